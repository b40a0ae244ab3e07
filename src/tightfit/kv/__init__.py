"""The paged KV cache, with its codecs and eviction policies, and the recurrent state of linear-attention layers.

Start with `paged_cache`. One `PageStore` owns the pages of all layers, in a `SlabHeap` or in the `SpillFiles`. Each
layer has a `PagePool`, with a `BlockTable` for each sequence. When a sequence begins a new page, `compaction` encodes
or evicts an older one. `page_layout` defines the bytes of a page.

The public part of the package is the numpy reference for the codecs, which is exported here. See docs/kv.md.
"""

from tightfit.kv.reference_codecs import Page, attend, decode_page, encode_page, mix, score

__all__ = ["Page", "attend", "decode_page", "encode_page", "mix", "score"]

"""The sizes of a KV cache's pages, of its layers and of the whole, which follow from its state specs and options."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import cycle

import numpy as np

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.kv.codecs import EXACT, GROUP_SIZES, CodecPair
from tightfit.kv.eviction import RECENT_PAGES, pages_for
from tightfit.kv.options import KVOptions
from tightfit.kv.page_layout import VECTOR_LANES, PageLayout, pad_axis
from tightfit.kv.quantizers import GAUSSIAN_LEVELS, Floats
from tightfit.kv.slab_heap import SlabLayout
from tightfit.kv.state_specs import AttentionSpec, EncodableSpec, EntriesSpec, SharedAttentionSpec, SlidingWindowSpec
from tightfit.ops import PAGE_TOKENS
from tightfit.sizes import MB, round_up

PAGES_PER_ESCAPE = 32
"""One page in this many may escape encoding, and stay exact, because its codec fits it badly."""
SLIDING_SPAN_PAGES = 16
"""The most pages that a sliding layer writes before it frees those behind its window."""
SPILLING_SPAN_PAGES = 4
"""The pages that one call of attention may write while others spill, even in the smallest heap."""

# With a limit, up to 4 sink pages stay exact, or an eighth of the limit if that is more.
_EXACT_SINK_PAGES = 4
_EXACT_SINK_DIVISOR = 8

# Memory outside the arena.
_ENCODING_COPIES = 8  # float32 copies of a page that exist while it is encoded
_LINEAR_ALGEBRA_BYTES = 8 * MB  # the code and buffers of BLAS, LAPACK and the FFT
_BYTES_PER_BASIS_VALUE = 32  # a [dim, dim] basis, and the temporaries that build it
_BYTES_PER_SHARED_BASIS_VALUE = 12  # float32: the basis, and the two padded copies that the kernels read

_CODING_ARGUMENTS = {"basis": "own_basis", "levels": "own_levels"}
"""The fields of a page's record that have another name in `ops.Coding`."""


class PageShape:
    """The format of one page of one layer: a numpy record for each KV head. Latent attention stores keys only."""

    def __init__(self, heads: int, dim: int, latent: bool, codecs: CodecPair) -> None:
        if latent and (codecs.keys.keys_only or codecs.keys != codecs.values):
            raise TightfitError("This model's keys and values are one latent. Give --kv one codec, such as affine4.")
        self.layouts = {"keys": PageLayout(codecs.keys, dim, keys=True)}
        if not latent:
            self.layouts["values"] = PageLayout(codecs.values, dim, keys=False)
        self.dtype = np.dtype([(kind, layout.dtype) for kind, layout in self.layouts.items()])
        self.bytes = heads * self.dtype.itemsize
        self.value_count = heads * dim * PAGE_TOKENS * len(self.layouts)
        """How many numbers a page stands for, over its keys and values."""
        self.codings = self.codings_with(None)

    def codings_with(self, shared: Floats | None) -> tuple[ops.Coding, ops.Coding]:
        """Returns the kernels' descriptions of the keys and of the values. `shared` is a sequence's basis for keys."""
        key_layout = self.layouts["keys"]
        key_coding = _coding(key_layout, record_offset=0, shared_basis=shared)
        value_layout = self.layouts.get("values")
        if value_layout is None:
            return key_coding, key_coding
        return key_coding, _coding(value_layout, record_offset=key_layout.dtype.itemsize, shared_basis=None)


class EntryPageShape(PageShape):
    """The format of a page of entries, which only the kernels look inside."""

    def __init__(self, entries: ops.Entries) -> None:
        self.layouts = {}
        self.dtype = np.dtype([("entries", np.uint8, (entries.page_bytes,))])
        self.bytes = entries.page_bytes
        self.value_count = 0  # no codec applies to them, so they do not count towards the cache's rate


_page_shape = cache(PageShape)  # most layers of a model have the same one


class LayerShape:
    """One layer's two page formats, exact and encoded, and how many pages of each it may have."""

    def __init__(
        self, spec: AttentionSpec, codecs: CodecPair, options: KVOptions, kinds: dict[tuple[bool, int], int]
    ) -> None:
        """`kinds` numbers the kinds of pages so far, by (encoded, bytes). This layer's are added to it."""
        heads = self.heads = spec.heads
        self.is_shared = isinstance(spec, SharedAttentionSpec)
        """Whether several layers attend to these pages."""
        self.limit = options.limit
        self.encodes = codecs != EXACT
        self.is_exact = not self.encodes and not self.limit
        """Whether every page stays as it was written."""

        is_latent = heads.latent > 0
        self.exact = _page_shape(heads.kv, heads.dim, is_latent, EXACT)
        self.encoded = _page_shape(heads.kv, heads.dim, is_latent, codecs)
        self.entries = spec.entries if isinstance(spec, EntriesSpec) else None
        """What its pages hold, if not keys and values."""
        values = self.encoded.layouts["keys" if is_latent else "values"]
        if self.entries:
            self.exact = self.encoded = EntryPageShape(self.entries)
        self.exact_kind = kinds.setdefault((False, self.exact.bytes), len(kinds))
        self.encoded_kind = kinds.setdefault((self.encodes, self.encoded.bytes), len(kinds))

        self.carried_floats = heads.queries * (ops.CARRIED_FLOATS + (0 if values.basis is None else values.width))
        """What one token's softmaxes take between two ranges of spilled pages."""
        self.decode_carried_floats = 2 * self.carried_floats + heads.outputs
        """The same in decode, where a token also carries the softmaxes of a split that the range has cut."""

        self.sliding_pages: int | None = None
        """The pages that a sliding window reaches into. A limit's policy may need older ones, so it keeps them."""
        if isinstance(spec, SlidingWindowSpec) and not self.limit:
            self.sliding_pages = spec.pages

        self.window_pages = self.limit.window_pages if self.limit else RECENT_PAGES
        """The newest pages, which stay exact."""
        self.max_exact_sink_pages = 1
        """The most sink pages that stay exact. The rest of a longer system prompt is kept, but encoded."""
        if self.limit:
            self.max_exact_sink_pages = max(_EXACT_SINK_PAGES, self.limit.pages // _EXACT_SINK_DIVISOR)

    def slot_counts(self, pages: int, sequences: int) -> tuple[int, int]:
        """Returns how many exact slots and how many encoded slots hold `pages` pages, spread over `sequences`."""
        if not self.encodes:
            return pages, 0
        exact_per_sequence = self.max_exact_sink_pages + self.window_pages + 1
        exact_slots = sequences * exact_per_sequence + pages // PAGES_PER_ESCAPE
        encoded_slots = pages - 1 - self.window_pages  # the first page and the window are never encoded
        return min(exact_slots, pages), max(0, encoded_slots)

    def max_new_pages(self, position: int, tokens: int) -> tuple[int, int]:
        """Returns how many exact and encoded pages a sequence may gain with these tokens, if forks keep the others."""
        pages = pages_for(position + tokens) - pages_for(position)
        rewritten = pages
        if self.limit:
            if pages and self.limit.policy == "spectral" and pages_for(position + tokens) > self.limit.pages:
                rewritten += self.limit.band_pages(sink_pages=1)
            rewritten = min(rewritten, self.limit.pages)
        if not self.encodes:
            return rewritten, 0
        escapes = 1 + pages // PAGES_PER_ESCAPE
        if self.limit:  # evicting pages brings an earlier escape nearer, or removes it
            escapes += 1 + self.limit.pages // PAGES_PER_ESCAPE
        return min(pages, self.max_exact_sink_pages + self.window_pages + escapes), rewritten

    def first_page_seen(self, position: int) -> int:
        """Returns the index of the first page that the token at `position` attends to."""
        if not self.heads.window:
            return 0
        return max(0, position + 1 - self.heads.window) // PAGE_TOKENS


class CacheShape:
    """The shapes of all the layers that attend, from which the planner sizes a KV cache."""

    def __init__(self, specs: Sequence[AttentionSpec], options: KVOptions) -> None:
        """`specs` are those of all the layers, in order. Specs that are shared become one entry of `layers`."""
        if options.limit:
            _check_evictable(specs)
        encodable = sum(isinstance(spec, EncodableSpec) for spec in specs)
        if len(options.codecs) not in (1, encodable):
            raise TightfitError(
                f"--kv lists {len(options.codecs)} codecs, and {encodable} layers of this model attend to a cache of "
                "their own. Give one codec for all of them, or one for each."
            )
        codecs = cycle(options.codecs)
        kinds: dict[tuple[bool, int], int] = {}
        indices: dict[str | int, int] = {}  # by a shared spec's key, or else by the spec's own number
        self.layers: list[LayerShape] = []
        self.layer_of_spec: list[int] = []
        """For each of `specs`, its index in `layers`."""
        for number, spec in enumerate(specs):
            index = indices.setdefault(spec.key if isinstance(spec, SharedAttentionSpec) else number, len(self.layers))
            self.layer_of_spec.append(index)
            if index == len(self.layers):
                pair = next(codecs) if isinstance(spec, EncodableSpec) else EXACT
                self.layers.append(LayerShape(spec, pair, options, kinds))
        self.is_uniform = encodable == len(specs)
        """Whether each spec has pages of its own, with keys and values for every token."""
        self.slabs = SlabLayout([size for _, size in kinds])
        self.largest_page_bytes = max(self.slabs.page_bytes, default=0)
        self.limit = options.limit
        self.is_exact = all(layer.is_exact for layer in self.layers)
        self.private_pages = 0 if self.is_exact else RECENT_PAGES
        """See `KVCapacity.private_pages`."""

    def min_pages(self, context: int, sequences: int) -> int:
        """Returns the fewest pages that a layer needs.

        With a limit, each sequence has pages of its own. Without one, the sequences share the pages of one context,
        plus those at the end of a fork, which it cannot share.
        """
        if self.limit:
            return sequences * min(pages_for(context), self.limit.pages)
        if sequences > 1:
            return pages_for(context) + 1 + self.private_pages
        return pages_for(context)

    def count_by_kind(self, counts: Iterable[tuple[LayerShape, tuple[int, int]]]) -> list[int]:
        """Adds up some layers' counts of (exact, encoded) pages, by the kind of page."""
        totals = [0] * len(self.slabs.page_bytes)
        for layer, (exact, encoded) in counts:
            totals[layer.exact_kind] += exact
            totals[layer.encoded_kind] += encoded
        return totals

    def compaction_bytes(self, sequences: int) -> int:
        """Returns what the encoders and the eviction policies take outside the arena."""
        if self.is_exact:
            return 0

        float_page_bytes = max(4 * layer.exact.value_count for layer in self.layers)
        dim = max(layer.heads.dim for layer in self.layers)
        total = _LINEAR_ALGEBRA_BYTES + _ENCODING_COPIES * float_page_bytes + _BYTES_PER_BASIS_VALUE * dim * dim
        if self.limit and self.limit.policy == "spectral":
            # A merge holds its result as float16, and one head's tokens with their rotations and spectra.
            merge_bytes_per_token = 32 * (dim + 32)
            total += self.limit.pages * (float_page_bytes // 2 + PAGE_TOKENS * merge_bytes_per_token)
        for layer in self.layers:
            key_layout = layer.encoded.layouts.get("keys")
            if key_layout and key_layout.codec.basis == "shared":
                basis_values = layer.heads.kv * round_up(dim, VECTOR_LANES) * round_up(key_layout.width, VECTOR_LANES)
                total += sequences * basis_values * _BYTES_PER_SHARED_BASIS_VALUE
        return total


def attention_thread_bytes(heads: ops.Heads) -> int:
    """Returns the most that each thread of the attention kernel takes, whatever the codec."""
    return ops.attention_bytes(round_up(heads.dim, max(GROUP_SIZES)))


def can_evict(specs: Sequence[AttentionSpec]) -> bool:
    """Returns whether layers with this state can have a limit."""
    try:
        _check_evictable(specs)
    except TightfitError:
        return False
    return True


def _check_evictable(specs: Sequence[AttentionSpec]) -> None:
    """Refuses a limit for state whose meaning depends on where its tokens lie."""
    remedy = "Leave it out: what does not fit in memory goes to disk."
    if any(isinstance(spec, EntriesSpec) or spec.heads.rotated_values for spec in specs):
        raise TightfitError(f"--kv-limit does not work with this model's indexer or compressed attention. {remedy}")
    if any(isinstance(spec, SharedAttentionSpec) for spec in specs):
        raise TightfitError(f"--kv-limit does not work with this model, whose layers share their KV cache. {remedy}")


def _coding(layout: PageLayout, record_offset: int, shared_basis: Floats | None) -> ops.Coding:
    """Describes to the kernels a layout that begins `record_offset` bytes into a head's record."""
    field_offsets = {}
    for name, (_, offset, *_) in (layout.dtype.fields or {}).items():
        field_offsets[_CODING_ARGUMENTS.get(name, name)] = record_offset + offset

    constants = {}
    if layout.codec.family == "rotated":
        constants["levels"] = GAUSSIAN_LEVELS[layout.bits]
    basis = layout.basis if shared_basis is None else shared_basis
    if basis is not None:
        by_head = basis.reshape(-1, *basis.shape[-2:])
        constants["basis"] = np.ascontiguousarray(pad_axis(by_head, VECTOR_LANES, axis=-1))
        constants["back"] = np.ascontiguousarray(pad_axis(by_head.mT, VECTOR_LANES, axis=-1))
    return ops.Coding(layout.bits, layout.width, layout.group, layout.codec.segments, **field_offsets, **constants)  # type: ignore[arg-type]

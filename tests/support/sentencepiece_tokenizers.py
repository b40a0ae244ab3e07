"""Small tokenizers in the style of SentencePiece."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers


def sentencepiece(style="first"):
    """A byte-fallback tokenizer whose roles take up white space, as Phi-3's do. Styles differ in marking a start."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab<>s", "▁a", "▁▁", "ab"]
    merges = [("▁", "a"), ("▁", "▁"), ("a", "b")]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
    if style == "legacy":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    roles = [AddedToken(text, rstrip=True, normalized=False) for text in ("<|user|>", "<|assistant|>")]
    tokenizer.add_special_tokens(["<s>", "</s>", *roles, AddedToken("<|end|>", lstrip=True, normalized=False)])
    return tokenizer

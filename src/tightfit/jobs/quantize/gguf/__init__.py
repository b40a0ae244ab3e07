"""GGUF as the output of `tightfit quantize`: its header, tokenizer, tensors and types."""

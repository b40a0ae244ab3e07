"""The tokenizer that a GGUF file's metadata describes.

`vocabulary` reads the tokens, `encoders` turns ordinary text into them with `merges`, and `backend` adds the special
tokens. `settings` gives the rest of the metadata the form of transformers' JSON files.

The tokenizers library is not used. It would need SentencePiece's scores expanded into merges, and it takes five to
eight times the memory to load a large vocabulary.
"""

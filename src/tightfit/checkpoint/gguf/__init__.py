"""Reads GGUF files where they lie: their headers, their splits, and what they mean in transformers' terms."""

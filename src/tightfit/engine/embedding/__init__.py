"""Embeddings: from texts to token ids, through the engine, and from hidden states to one vector for each text."""

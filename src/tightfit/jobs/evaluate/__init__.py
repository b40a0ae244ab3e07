"""`tightfit eval`: perplexity, and the KL divergence from a reference model."""

"""Speculative decoding: proposers suggest draft tokens, and the model keeps those that it would have sampled."""

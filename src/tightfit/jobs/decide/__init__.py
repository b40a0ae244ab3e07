"""Typed questions about a state, answered with a probability for each option, from one pass and no generation."""

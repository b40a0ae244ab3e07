"""The decoder's forward pass, and one short module for each model family."""

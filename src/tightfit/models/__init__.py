"""The decoder's forward pass, and one short module for each model family.

A family's `build(config)` fills in the defaults that transformers has for it, and composes blocks from `layers`.
`registry` finds the family for a checkpoint.
"""

"""Decides with a checkpoint's own joint-schema head, such as Clef's.

decider.py       the `Decider` that ties the rest together
prompt_text.py   the sentences that the head was trained on
encoding.py      a record as tokens, with the spans of its questions and options
config.py        the head's config, the tensors that it implies, and the memory that it takes
weights.py       those tensors, found in the head's file
layers.py        torch's attention and transformer layers
forward.py       the forward pass
"""

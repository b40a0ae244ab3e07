"""Decides with Sarvam Prism, whose backbone attends both ways and whose head compares the options.

decider.py    the `Decider` that ties the rest together
encoding.py   a question as tokens, with their mask and positions
head.py       the head's tensors and its forward pass
"""

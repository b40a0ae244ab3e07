"""The interactive chat of `tightfit run`: its input, its commands, its saved conversations and its Markdown."""

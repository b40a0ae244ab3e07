"""Finds a checkpoint's files, in a folder or on the Hub, and reads its config and its tensors' headers."""

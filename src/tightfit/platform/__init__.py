"""The operating system: files, direct reads, memory, cores and folders. Nothing here knows what a model is."""

"""The prompt cache, which keeps computed prefixes on disk, across restarts and between processes."""

"""Tells a client's user how far a cluster has come in starting, which may take minutes."""

import logging

STARTUP_LOG = logging.getLogger("tightfit.cluster.startup")
"""Its messages are at the level INFO. The command line prints them, and a Python program may."""

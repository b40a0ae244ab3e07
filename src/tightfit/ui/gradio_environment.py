"""Configures Gradio through its environment variables, in place of the user's. This module does not import Gradio."""

import os
import shutil
import sys

from tightfit.platform.folders import temporary_directory


def isolate_gradio() -> None:
    """Replaces Gradio's variables with ours. Call it first: Gradio reads some of them as it is imported."""
    for name in [name for name in os.environ if name.startswith("GRADIO_")]:
        del os.environ[name]
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    # For its monitoring page, the queue would keep 10,000 calls, and summarize them with pandas after each.
    os.environ["GRADIO_ANALYTICS_MAX_EVENTS"] = "1"
    os.environ["GRADIO_ANALYTICS_CACHE_FREQUENCY"] = str(sys.maxsize)
    with temporary_directory() as unused_path:
        os.environ["GRADIO_TEMP_DIR"] = unused_path


def remove_gradio_folder() -> None:
    """Removes the folder that mounting a page creates, for a feature that is off."""
    shutil.rmtree(os.environ["GRADIO_TEMP_DIR"], ignore_errors=True)

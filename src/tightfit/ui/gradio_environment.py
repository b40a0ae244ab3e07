"""Keeps the user's environment from configuring Gradio. This module does not import Gradio."""

import os


def isolate_gradio() -> None:
    """Removes Gradio's variables, and turns its analytics off. Call it first: Gradio reads them as it is imported."""
    for name in [name for name in os.environ if name.startswith("GRADIO_")]:
        del os.environ[name]
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

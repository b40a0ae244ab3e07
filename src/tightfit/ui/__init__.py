"""The web console, on Gradio: see docs/console.md. Importing this package imports Gradio."""

import os

# Gradio takes settings from the environment as it is imported and long after. None of a user's may apply here.
for _name in [name for name in os.environ if name.startswith("GRADIO_")]:
    del os.environ[_name]
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

from tightfit.ui.console import with_console  # noqa: E402

__all__ = ["with_console"]

"""The web console, on Gradio. See docs/console.md."""

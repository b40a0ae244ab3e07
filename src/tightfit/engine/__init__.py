"""Opens a model, and turns prompts and conversations into answers."""

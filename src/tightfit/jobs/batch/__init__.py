"""`tightfit batch` and `Model.batch`: many prompts share each pass over the weights."""

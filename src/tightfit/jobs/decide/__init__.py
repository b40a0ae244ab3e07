"""`tightfit decide`: answers typed questions about a state with a probability for each option, without generating."""

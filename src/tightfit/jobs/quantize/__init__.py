"""`tightfit quantize`: writes a smaller copy of a checkpoint, inside the budget."""

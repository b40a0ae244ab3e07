"""`tightfit bench`: the memory, speed and accuracy of each kind of KV cache."""

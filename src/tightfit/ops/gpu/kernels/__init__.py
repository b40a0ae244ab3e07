"""The Triton kernels. As on the CPU, a row's result depends on neither the other rows nor how a weight was sliced.

So a kernel's tile sizes are chosen from the width of its input and the phase, and never from the number of rows.
"""

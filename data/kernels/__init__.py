"""The per-row loops of batch building, compiled by Numba. They release the GIL.

Import these modules inside the function that calls them: importing Numba would slow down every
command, and most need no kernel. Kernels allocate nothing and check no bounds, so the caller passes
C-contiguous output and scratch arrays of sufficient size.
"""

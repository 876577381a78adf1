"""The inner loops, written once for each back end: plain PyTorch, Numba and Triton."""

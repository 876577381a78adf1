"""The Numba back end, for CPU tensors."""

"""The inner loops, written once for each back end: plain PyTorch, Numba and Triton.

The files in this folder hold what the back ends share. Start with ``operands.py``, which defines
the terms that they all use.
"""

"""The Numba back end, for CPU tensors.

Its kernels take tensors as integer addresses, which they access with ``read`` and ``write`` from
``intrinsics.py``. The ``plain`` back end computes the same things, and is easier to read.
"""

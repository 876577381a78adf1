"""Runs the PTX that Triton compiles for a GPU on CPU tensors, and checks every memory access.

Triton's interpreter has no threads, layouts or vector accesses. Here the threads of a block are
NumPy vectors. It needs Linux, and a process that imported Triton without ``TRITON_INTERPRET=1``.

It raises:

* ``Fault`` on a misaligned access; on one outside shared memory, or outside every live storage
  whose ``data_ptr()`` was called under the emulator; on a barrier that some threads miss; and on
  too large a grid.
* ``Race`` if two blocks, or two threads with no barrier between, store different values at one
  address, or one loads what the other changes. In shared memory a warp counts as one thread.
* ``Unsupported`` on an instruction that it lacks. Most are one more line in ``arithmetic.py``.

It cannot see time, streams, or what ``ptxas`` makes of the PTX; a stray access that lands in a
known storage; the last bits of approximate instructions; or atomics as a means to order accesses.
"""

from .errors import Fault, Race, Unsupported
from .launch import Report, emulate

__all__ = ["Fault", "Race", "Report", "Unsupported", "emulate"]

"""Estimators on plain tensors.

They share these conventions.

* Step t is *linked* to t+1 unless t is the last step, is done or terminated, or either step is
  masked. ``<x>`` below is x at t+1 where linked, and 0 elsewhere. V' is ``next_value``, read as 0
  where terminated. Masked steps yield 0.
* Inputs of lower rank gain trailing axes, then axes of size 1 broadcast. Flags may be bool,
  integer or float. ``gamma`` and ``lmbda`` are numbers in [0, 1], or tensors that broadcast.
* Results are float64 if the reward or a value is, and float32 otherwise.
"""

from torchrl_traj.functional._estimators import gae, retrace, returns, rho, vtrace

__all__ = ["gae", "retrace", "returns", "rho", "vtrace"]

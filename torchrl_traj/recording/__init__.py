"""Recording trajectories from a hand-written loop."""

from torchrl_traj.recording._recorder import Recorder

__all__ = ["Recorder"]

"""History windows and n-step returns, rebuilt from stored steps."""

from torchrl_traj.windows._history import HistoryWindows
from torchrl_traj.windows._nstep import NStep
from torchrl_traj.windows._streams import Window

__all__ = ["HistoryWindows", "NStep", "Window"]

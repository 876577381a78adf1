"""History windows and n-step returns, rebuilt from stored steps."""

from torchrl_traj.windows._future import FutureWindows, futures_of
from torchrl_traj.windows._history import HistoryWindows, keys_of, streams_of
from torchrl_traj.windows._nstep import NStep, horizon, lookahead
from torchrl_traj.windows._online import StepWindows
from torchrl_traj.windows._window import Window

"""Readers of other projects' datasets, for use with ``TrajectoryBuffer.from_episodes``.

Each reader returns an iterable of episodes, and each episode is a dict of NumPy arrays. Row t of
the action, the reward and the end flags belongs to the step taken from row t of the observation. If
an observation has one more row than the action, that row is the final observation.
"""

from torchrl_traj.read.d4rl import d4rl
from torchrl_traj.read.diffusion_policy import diffusion_policy
from torchrl_traj.read.dreamer import dreamer
from torchrl_traj.read.lerobot import lerobot
from torchrl_traj.read.minari import minari
from torchrl_traj.read.ogbench import ogbench
from torchrl_traj.read.rlds import rlds
from torchrl_traj.read.rlpd import rlpd
from torchrl_traj.read.robomimic import robomimic
from torchrl_traj.read.td_mpc2 import td_mpc2

__all__ = [
    "d4rl",
    "diffusion_policy",
    "dreamer",
    "lerobot",
    "minari",
    "ogbench",
    "rlds",
    "rlpd",
    "robomimic",
    "td_mpc2",
]

"""Readers of other projects' datasets. Each gives episodes for ``TrajectoryBuffer.from_episodes``.

An episode is a dict of NumPy arrays. Row t of an action, a reward or an end flag belongs to row t
of the observation, and an observation with one more row ends with the final observation.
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

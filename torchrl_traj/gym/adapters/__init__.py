"""One adapter for each simulator, which makes it behave as a Gymnasium ``VectorEnv``.

No other part of the package names a simulator, and none of these files imports one.
"""

from __future__ import annotations

from gymnasium.vector import VectorEnv

from torchrl_traj.gym.adapters.ale import Ale
from torchrl_traj.gym.adapters.base import Adapter
from torchrl_traj.gym.adapters.envpool import EnvPool
from torchrl_traj.gym.adapters.gymnasium import NativelyVectorized, SyncOrAsync
from torchrl_traj.gym.adapters.isaac_lab import IsaacLab
from torchrl_traj.gym.adapters.maniskill import ManiSkill
from torchrl_traj.gym.adapters.mjlab import Mjlab
from torchrl_traj.gym.adapters.rsl_rl import RslRl

# An rsl_rl wrapper has mjlab or Isaac Lab inside it, so it is looked for first.
_ADAPTERS = RslRl, Mjlab, IsaacLab, ManiSkill, EnvPool, Ale, SyncOrAsync, NativelyVectorized


def adapter_for(env: object) -> Adapter:
    for kind in _ADAPTERS:
        if kind.serves(env):
            return kind(env)
    if isinstance(env, VectorEnv):
        return Adapter(env)
    raise TypeError(
        f"Expected a vector environment, got {type(env).__name__}: use make_vec, or the "
        "simulator's own vector wrapper. docs/recording.md lists the simulators that are served."
    )

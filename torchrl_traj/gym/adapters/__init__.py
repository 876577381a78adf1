"""Adapters, each of which makes one simulator behave as a Gymnasium ``VectorEnv``.

Code that is specific to a simulator belongs here and nowhere else in the package. Simulators are
recognized by their class names and attributes, so none of these files imports one.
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

# The first adapter that matches is used. ``RslRl`` comes first, because an rsl_rl wrapper has an
# mjlab or Isaac Lab environment inside it.
_ADAPTERS = RslRl, Mjlab, IsaacLab, ManiSkill, EnvPool, Ale, SyncOrAsync, NativelyVectorized


def adapter_for(env: object) -> Adapter:
    """Wraps ``env`` in the adapter for its simulator. Raises if it is not a vector environment."""
    for kind in _ADAPTERS:
        if kind.serves(env):
            return kind(env)
    if isinstance(env, VectorEnv):
        return Adapter(env)
    raise TypeError(
        f"Expected a vector environment, got {type(env).__name__}. Use gymnasium.make_vec, or the "
        "simulator's own vector wrapper. See the manual's page on recording for the supported "
        "simulators."
    )

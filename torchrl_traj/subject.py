"""Presents a rollout, a buffer or a ``Recorder`` in one form, so that it can be inspected.

``describe``, ``plot``, ``statistics`` and ``episode_table`` accept any of the three, which is
called a ``Subject``. They read it through a ``View``, whose ``ring`` gives the steps in time order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from torchrl_traj.keys import DEFAULT_KEYS, STEPS_TO_NEXT, Keys, checked_keys
from torchrl_traj.recorder import Recorder, held_steps
from torchrl_traj.ring.ring import ring_of
from torchrl_traj.store.view import View, call_with_buffer, is_buffer, viewing
from torchrl_traj.tensors import time_dim_of

Result = TypeVar("Result")
Subject: TypeAlias = TensorDictBase | ReplayBuffer | Recorder


def is_empty(data: Subject) -> bool:
    """Returns whether ``data`` has no steps. Raises if it is not a supported kind of data."""
    if isinstance(data, TensorDictBase):
        return not data.numel() or not data.batch_size.numel() or data.is_empty()
    if isinstance(data, Recorder) or is_buffer(data):
        return not len(data)
    raise TypeError(
        f"Expected a TensorDict, a replay buffer or a Recorder, got {type(data).__name__}."
    )


def examine(data: Subject, keys: Keys | None, look: Callable[[View], Result]) -> Result:
    """Returns ``look(view)`` for a view of ``data``, which must not be empty.

    For a Ray-hosted buffer, ``look`` runs in the actor that holds the data.
    """
    if is_buffer(data):
        return call_with_buffer(data, _examine_buffer, keys, look)
    with torch.no_grad():
        steps = held_steps(data) if isinstance(data, Recorder) else data
        dim = time_dim_of(steps)
        # Shuffled steps and n-step transitions are not consecutive, so each gets its own lane.
        if dim is None or STEPS_TO_NEXT[0] in steps:
            steps, dim = steps.reshape(-1).unsqueeze(1), 1
        ring, places = ring_of(steps.detach(), dim, checked_keys(keys) or DEFAULT_KEYS)
        return look(View(ring, rollout=(steps, places)))


def _examine_buffer(
    buffer: ReplayBuffer, keys: Keys | None, look: Callable[[View], Result]
) -> Result:
    with viewing(buffer, keys, "This") as view:
        return look(view)

"""Buffers of each kind, and a machine that runs short at a chosen moment."""

import builtins
import contextlib
import errno
import io
import os

import numpy as np
import pytest
import torch
from tensordict import MemoryMappedTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.world import World, identity_critic, make_buffer, seeded
from torchrl_traj import (
    GAETransform,
    HistoryWindows,
    MixedBuffer,
    PrioritizedStepSampler,
    StepSampler,
    disk,
    refresh,
    trajectories,
)

KINDS = ["plain", "memmap", "shared", "prioritized", "text", "mixed"]
SHORTAGES = (OSError, MemoryError, RuntimeError)


def rollout(kind, seed, steps):
    data = World(2, seed=seed, ending=0.3).rollout(steps)
    data["action"] += 1000 * seed
    return with_text(data) if kind == "text" else data


def with_text(data):
    lanes = [
        torch.stack(
            [
                step.set_non_tensor("task", f"task {int(step['action'])}")
                for step in lane.rename(None).unbind(0)
            ]
        )
        for lane in data.unbind(0)
    ]
    return torch.stack(lanes).refine_names(None, "time")


def empty(kind):
    if kind == "mixed":
        members = {"old": empty("prioritized"), "new": empty("plain")}
        return MixedBuffer(members, {"old": 0.5, "new": 0.5}, writes_to="new", generator=seeded(0))
    options = {"history": HistoryWindows({"observation": 2}), "store_once": ["observation"]}
    sampler = PrioritizedStepSampler if kind == "prioritized" else StepSampler
    return make_buffer(
        "ours", 12, memmap=kind == "memmap", shared=kind == "shared",
        sampler=sampler(unscored="skip"), generator=seeded(0), **options,
    )  # fmt: skip


def filled(kind, seed):
    """Wrapped. With an odd ``seed`` it also has scores and priorities, which need more arrays."""
    buffer = empty(kind)
    for member in members_of(buffer):
        for part in rollout(kind, seed, 7 + seed).split(4, 1):
            member.extend(part)
        if seed % 2:
            refresh(member, critic=identity_critic(), transform=GAETransform(0.5, 1.0))
            batch = member.sample(4)
            member.update_tensordict_priority(batch.set("td_error", batch["action"].float()))
    if kind == "mixed":
        buffer.shares = {"old": seed / 4, "new": 1 - seed / 4}
    return buffer


def members_of(buffer):
    return list(buffer.buffers.values()) if isinstance(buffer, MixedBuffer) else [buffer]


def contents(buffer):
    """All that it holds and would draw, as a value to compare. It advances the generators."""
    found = [dict(getattr(buffer, "shares", {}))]
    for member in members_of(buffer):
        for data in (trajectories(member), member.sample(4)) if len(member) else ():
            data = data.exclude("index_serial")
            found += [repr(sorted((str(k), x.tolist()) for k, x in data.items(True, True)))]
            found += [repr(data["task"]) if "task" in data else None]
        found += [member.sizes]
    return found


def _outside_modes(function):
    def call(*args):
        with _disable_current_modes():
            return function(*args)

    return call


class Shortage(TorchDispatchMode):
    """Fails the k-th allocation, open, write, sync or rename; if ``lasting``, all later too."""

    def __init__(self, k, lasting):
        super().__init__()
        self.k, self.lasting, self.count = k, lasting, 0

    @property
    def happened(self):
        return self.count > self.k

    def _point(self, error):
        self.count += 1
        if self.count == self.k + 1 or (self.lasting and self.happened):
            raise error

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function._schema.returns
        if any(x.alias_info is None and "Tensor" in str(x.type) for x in results):
            self._point(RuntimeError("DefaultCPUAllocator: can't allocate memory"))
        return function(*args, **kwargs or {})

    def _failing(self, function, error):
        def call(*args, **kwargs):
            self._point(error())
            return function(*args, **kwargs)

        return call

    @contextlib.contextmanager
    def active(self):
        def full():
            return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        real_open, failing = self._failing(io.open, full), self._failing

        class File:
            def __init__(self, *args, **kwargs):
                self.file = real_open(*args, **kwargs)
                self.write = failing(self.file.write, full)

            def __getattr__(self, name):
                return getattr(self.file, name)

            def __enter__(self):
                return self

            def __exit__(self, *error):
                self.file.close()

        with pytest.MonkeyPatch.context() as patch, self:
            for name in ("open", "fsync", "replace", "mkdir", "scandir", "posix_fallocate"):
                patch.setattr(os, name, failing(getattr(os, name), full))
            patch.setattr(io, "open", File)
            patch.setattr(builtins, "open", File)
            patch.setattr(np, "zeros", failing(np.zeros, MemoryError))
            # A subclass of Tensor cannot be made under a dispatch mode.
            mapping = _outside_modes(MemoryMappedTensor.from_filename)
            patch.setattr(MemoryMappedTensor, "from_filename", failing(mapping, full))
            patch.setattr(disk, "_Mapping", failing(disk._Mapping, full))
            yield


def at_each_point(start, work, lasting, stride):
    """Yields ``start()`` after ``work`` on it has met a shortage, and whether that raised."""
    work(start())  # Imports and compilation come first.
    for k in range(0, 10_000, stride):
        subject, shortage, raised = start(), Shortage(k, lasting), False
        try:
            with shortage.active():
                work(subject)
        except (*SHORTAGES, ValueError):
            if not shortage.happened:
                raise
            raised = True
        if not shortage.happened:
            assert k, "The work has no point at which it could fail."
            return
        yield subject, raised

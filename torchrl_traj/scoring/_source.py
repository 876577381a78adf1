"""What modules read: the steps of a ring, as stored or as a buffer's transforms show them."""

from __future__ import annotations

import contextlib
import copy
import warnings
import weakref
from collections.abc import Collection, Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer
from torchrl.envs import Transform, transforms

from torchrl_traj import compat
from torchrl_traj.kernels import plain
from torchrl_traj.schema import (
    SCORE_FIELDS,
    TEXT,
    Keys,
    Leaves,
    Path,
    as_path,
    group_shape,
    lending_keys,
    moved,
    paths_of,
    show,
    take_apart,
    under,
)
from torchrl_traj.timeline import Ring, observation_paths
from torchrl_traj.transforms import ScoreTransform, parts_of

Inputs = dict[Path, Path | None]  # for each tensor that a module reads, the entry that feeds it

_AT_ONCE = 8192  # steps
_ALONG_TIME = (
    transforms.ActionChunkTransform,
    transforms.BurnInTransform, transforms.CatFrames, transforms.NextStateReconstructor,
    transforms.RandomCropTensorDict, transforms.RewardSum, transforms.TimeMaxPool,
)  # fmt: skip


class Source:
    def __init__(self, ring: Ring, parts: Sequence[Transform] = ()) -> None:
        self.ring, self._parts = ring, parts
        self.paths, self.groups = ring.table.paths, ring.table.groups
        self.changed: set[Path] = set()  # what the transforms rewrite or add
        for part in parts:
            if isinstance(part, _ALONG_TIME):
                raise ValueError(
                    f"buffer_transforms=True runs the buffer's transforms on single steps, but "
                    f"{type(part).__name__} runs along time. For stacks, use history= instead."
                )
        if parts:
            data = self._stored(ring.grid()[0, :1])
            before = versions(data)
            data = self._transformed(data)
            leaves, self.groups, _ = take_apart(data)
            self.groups |= dict.fromkeys(ring.table.texts, TEXT)
            self.paths = [*leaves, *ring.table.texts]
            self.changed = set(written_since(before, data))

    def _stored(self, steps: Tensor) -> TensorDictBase:
        ring = self.ring
        return ring.assembled(ring.read(steps), steps.shape)

    def _transformed(self, data: TensorDictBase) -> TensorDictBase:
        shape = data.shape
        with lending_keys(self.ring.keys):
            for part in self._parts:
                if (data := part(data)).shape != shape:
                    raise ValueError(
                        f"The buffer's {type(part).__name__} changes the batch's shape, so its "
                        "results belong to no stored step. Pass buffer_transforms=False."
                    )
        return data

    def read(self, steps: Tensor, paths: Collection[Path]) -> Leaves:
        """Copies of entries at 1-D ``steps``."""
        if not self.changed.intersection(paths):
            return self._as_stored(steps, paths)
        pieces = []
        for some in steps.split(_AT_ONCE):
            leaves = take_apart(self._transformed(self._stored(some)))[0]
            if texts := under(self.ring.table.texts, paths):
                leaves |= self.ring.read(some, texts)
            pieces.append([moved(leaves[path], self.ring.device) for path in paths])
        return dict(zip(paths, map(torch.cat, zip(*pieces))))

    def _as_stored(self, steps: Tensor, paths: Collection[Path]) -> Leaves:
        ring, table = self.ring, self.ring.table
        if table.keeps_marks or not all(
            p in table.leaves and p not in table.rebuilt for p in paths
        ):
            return ring.read(steps, paths)
        # A rollout's table serves one call, and planning its reads would cost more than they do.
        cells = ring.cells(steps)
        return {path: plain.rows_of(table.flat(path), cells) for path in paths}

    def inputs(self, inputs: Inputs, steps: Tensor | range) -> Leaves:
        """A module's inputs at ``steps``. Those of a range may be views."""
        ring, paths = self.ring, list(dict.fromkeys(filter(None, inputs.values())))
        if isinstance(steps, Tensor):
            found = self.read(steps, paths)
        elif self.changed.intersection(paths):
            found = self.read(torch.arange(steps.start, steps.stop, device=ring.device), paths)
        else:
            found = {path: ring.column(path, steps.start, steps.stop) for path in paths}
        leaves = {name: found[path] for name, path in inputs.items() if path is not None}
        for name in inputs.keys() - leaves.keys():  # An is_init that is not stored is False.
            shape = (len(steps), *group_shape(self.groups, name[:-1]), 1)
            leaves[name] = torch.zeros(shape, dtype=torch.bool, device=ring.device)
        return leaves

    def lacks_next(self, next_inputs: Inputs, steps: Tensor) -> Tensor:
        """Which of ``steps`` have a next observation that is all NaN: TorchRL's mark for none."""
        table, result = self.ring.table, torch.zeros_like(steps, dtype=torch.bool)
        paths = [path for path in next_inputs.values() if path is not None]
        if self.changed.intersection(paths):
            paths += [("next", *path) for path in observation_paths(self.ring)]
        paths = [table.windows[p].next_source if p in table.windows else p for p in paths]
        paths = [p for p in paths if table.has(p) and table.like(p).is_floating_point()]
        for start in range(0, len(steps) if paths else 0, _AT_ONCE):
            for x in self._as_stored(
                steps[start : start + _AT_ONCE], dict.fromkeys(paths)
            ).values():
                if x.numel():
                    result[start : start + _AT_ONCE] |= x.isnan().view(len(x), -1).all(1)
        return result


def versions(data: TensorDictBase) -> dict[Path, tuple[Tensor, int]]:
    return {path: (x, compat.tensor_version(x)) for path, x in take_apart(data)[0].items()}


def written_since(before: Mapping[Path, tuple[Tensor, int]], data: TensorDictBase) -> Leaves:
    """The entries of ``data`` that are new, replaced or changed in place since ``versions``."""
    return {
        path: x
        for path, x in take_apart(data)[0].items()
        if path not in before
        or x is not before[path][0]
        or compat.tensor_version(x) != before[path][1]
    }


def read_transforms(buffer: ReplayBuffer, keys: Keys) -> list[Transform]:
    """The transforms of a buffer's draws, but for those that need the scores themselves."""
    scores = {path for field in SCORE_FIELDS for path in paths_of(keys, field)}
    return [
        part
        for part in parts_of(buffer.transform)
        if not isinstance(part, ScoreTransform) and not scores & declared(part, "in_keys")
    ]


def declared(part: object, which: str) -> set[Path]:
    """A transform's "in_keys" or "out_keys", and their twins under "next"."""
    paths = [as_path(key) for key in getattr(part, which, None) or ()]
    return {*paths, *[("next", *path) for path in paths]}


_examined: weakref.WeakKeyDictionary[ReplayBuffer, object] = weakref.WeakKeyDictionary()


def warn_of_read_transforms(buffer: ReplayBuffer, ring: Ring, read: Collection[Path]) -> None:
    """Warns once if the learner sees one of the entries ``read`` otherwise than it is stored."""
    parts = read_transforms(buffer, ring.keys)
    subject = list(map(id, parts)), set(read)
    if not parts or _examined.get(buffer) in (subject, "warned"):
        return
    _examined[buffer], rewritten = subject, set()
    for part in parts:
        rewritten |= declared(part, "out_keys")
        if not declared(part, "out_keys"):  # A bare function shows what it does only by running.
            with contextlib.suppress(Exception), torch.random.fork_rng([]):
                rewritten |= Source(ring, [copy.deepcopy(part)]).changed
    if found := under(read, rewritten):
        _examined[buffer] = "warned"
        warnings.warn(
            f"The buffer's transforms rewrite {show(found[0])}, but refresh gives its modules the "
            "stored one. Pass buffer_transforms=True to score what the learner sees, or "
            "buffer_transforms=False to keep this.",
            stacklevel=6,
        )

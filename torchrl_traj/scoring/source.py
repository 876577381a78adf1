"""What modules read: the steps of a ring, as stored or as a buffer's transforms show them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer
from torchrl.envs import Transform, transforms

from torchrl_traj import compat
from torchrl_traj.kernels import plain
from torchrl_traj.keys import (
    DEFAULT_KEYS,
    SCORE_FIELDS,
    Keys,
    Path,
    as_path,
    lending_keys,
    paths_of,
    show,
)
from torchrl_traj.ring.ring import Ring
from torchrl_traj.tensors import TEXT, Leaves, group_shape, moved, take_apart, under
from torchrl_traj.transforms import ScoreTransform, parts_of

Inputs = dict[Path, Path | None]  # for each tensor that a module reads, the entry that feeds it

_AT_ONCE = 8192  # steps
_SHORTEST_ROLLOUT = 16  # steps a lane. With fewer in a buffer, a module gets more padding.
# These only lay slices out, and change no step.
_FOR_SLICES = (
    transforms.ActionChunkTransform, transforms.BurnInTransform, transforms.RandomCropTensorDict,
)  # fmt: skip
_ALONG_TIME = (
    transforms.CatFrames, transforms.NextStateReconstructor, transforms.RewardSum,
    transforms.TimeMaxPool,
)  # fmt: skip


class Source:
    """The steps of a ``ring``, through the transforms in ``parts``.

    Args:
        is_buffer: the ring holds more steps from call to call, where a rollout has one size.
    """

    def __init__(
        self, ring: Ring, parts: Sequence[Transform] = (), is_buffer: bool = False
    ) -> None:
        self.ring = ring
        self.fewest_steps = ring.size  # that are usable, in any call of a run on such data
        if is_buffer:
            self.fewest_steps = _SHORTEST_ROLLOUT * ring.lanes
        elif ring.table.may_mask:
            self.fewest_steps = ring.size // 2
        self._parts = [part for part in parts if not isinstance(part, _FOR_SLICES + _ALONG_TIME)]
        self.paths, self.groups = ring.table.paths, ring.table.groups
        self.changed: set[Path] = set()  # what the transforms rewrite or add
        self._unknown = {  # what they make along time, and so cannot make of single steps
            path: type(part).__name__
            for part in parts
            if isinstance(part, _ALONG_TIME)
            for path in declared(part, "out_keys")
        }
        if self._parts:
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

    def check_known(self, paths: Iterable[Path]) -> None:
        for path in self._unknown.keys() & set(paths):
            raise ValueError(
                f"refresh reads {show(path)} step by step, but the buffer's {self._unknown[path]} "
                "makes it along time. For stacks, use history= instead. To score the stored "
                "entry, pass buffer_transforms=False."
            )

    def _transformed(self, data: TensorDictBase) -> TensorDictBase:
        shape = data.shape
        with lending_keys(self.ring.keys):
            for part in self._parts:
                try:
                    data = part(data)
                except KeyError as error:
                    raise KeyError(
                        "refresh runs the buffer's transforms on the stored steps, and one of "
                        "them "
                        f"failed: {error}. If it reads scores, give it those as in_keys, so that "
                        "it is left out; or pass buffer_transforms=False."
                    ) from error
                if getattr(data, "shape", None) != shape:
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
            paths += [("next", *path) for path in self.ring.table.observations]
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
    scores = {
        path
        for field in SCORE_FIELDS
        for names in (keys, DEFAULT_KEYS)
        for path in paths_of(names, field)
    }
    return [
        part
        for part in parts_of(buffer.transform)
        if not isinstance(part, ScoreTransform) and not scores & declared(part, "in_keys")
    ]


def declared(part: object, which: str) -> set[Path]:
    """A transform's "in_keys" or "out_keys", and their twins under "next"."""
    paths = [as_path(key) for key in getattr(part, which, None) or ()]
    return {*paths, *[("next", *path) for path in paths]}

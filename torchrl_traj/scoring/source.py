"""Reads the inputs of the modules, either as stored or through the buffer's transforms.

A ``Ring`` is the steps of a buffer or rollout. Its steps are numbered in time order.
"""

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
    paths_of,
    show,
    using_keys,
)
from torchrl_traj.ring.ring import Ring
from torchrl_traj.tensors import TEXT, Leaves, group_shape, moved, take_apart, under
from torchrl_traj.transforms import ScoreTransform, parts_of

# Maps each key that a module reads to the entry that feeds it. None stands for an ``is_init`` that
# is not stored.
Inputs = dict[Path, Path | None]

_STEPS_AT_ONCE = 8192
# A buffer is expected to hold this many steps in each lane. With fewer, a module gets more padding.
_SHORTEST_ROLLOUT = 16
# These transforms only rearrange slices and change no step, so they are left out.
_FOR_SLICES = (
    transforms.ActionChunkTransform,
    transforms.BurnInTransform,
    transforms.RandomCropTensorDict,
)
# These transforms combine several steps, so they cannot run on single steps.
_ALONG_TIME = (
    transforms.CatFrames,
    transforms.NextStateReconstructor,
    transforms.RewardSum,
    transforms.TimeMaxPool,
)


class Source:
    """Reads the steps of a ring as a learner would see them.

    Args:
        ring: the stored steps.
        parts: the buffer's transforms, which are applied to the steps that are read.
        is_buffer: whether the ring is a buffer's, which grows from call to call. A rollout has the
            same size each time.
    """

    def __init__(
        self, ring: Ring, parts: Sequence[Transform] = (), is_buffer: bool = False
    ) -> None:
        self.ring = ring
        # This estimates the fewest usable steps that any call in a training run will have.
        self.fewest_steps = ring.size
        if is_buffer:
            self.fewest_steps = _SHORTEST_ROLLOUT * ring.lanes
        elif ring.table.may_mask:
            self.fewest_steps = ring.size // 2
        self._parts = [part for part in parts if not isinstance(part, _FOR_SLICES + _ALONG_TIME)]
        self.paths, self.groups = ring.table.paths, ring.table.groups
        self.changed: set[Path] = set()  # These are the entries that the transforms rewrite or add.
        # These entries are made from several steps, so they cannot be read step by step. Each maps
        # to the name of its transform.
        self._unknown = {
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
        """Raises if one of ``paths`` is written by a transform that combines several steps."""
        if unknown := self._unknown.keys() & set(paths):
            path = next(iter(unknown))
            raise ValueError(
                f"refresh reads {show(path)} step by step, but the buffer's {self._unknown[path]} "
                "computes it from several steps. For frame stacks, use history= instead. To score "
                "the entry as it is stored, pass buffer_transforms=False."
            )

    def _transformed(self, data: TensorDictBase) -> TensorDictBase:
        shape = data.shape
        with using_keys(self.ring.keys):
            for part in self._parts:
                try:
                    data = part(data)
                except KeyError as error:
                    raise KeyError(
                        "refresh runs the buffer's transforms on the stored steps, and one of "
                        f"them failed: {error}. If it reads values or advantages, list those in "
                        "its in_keys, so that refresh leaves it out. Otherwise pass "
                        "buffer_transforms=False."
                    ) from error
                if getattr(data, "shape", None) != shape:
                    raise ValueError(
                        f"The buffer's {type(part).__name__} changes the batch's shape, so refresh "
                        "cannot match its results to the stored steps. Pass "
                        "buffer_transforms=False."
                    )
        return data

    def read(self, steps: Tensor, paths: Collection[Path]) -> Leaves:
        """Returns copies of the entries ``paths`` at the 1-D ``steps``, after the transforms."""
        if not self.changed.intersection(paths):
            return self._as_stored(steps, paths)
        pieces = []
        for some in steps.split(_STEPS_AT_ONCE):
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
        # A rollout's table is used for only one call, so planning a read would cost more than
        # indexing the columns directly.
        cells = ring.cells(steps)
        return {path: plain.rows_of(table.flat(path), cells) for path in paths}

    def inputs(self, inputs: Inputs, steps: Tensor | range) -> Leaves:
        """Returns a module's inputs at ``steps``. For a range, they may be views of the storage."""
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
        """Returns which ``steps`` have an all-NaN next observation, TorchRL's mark for none."""
        table, result = self.ring.table, torch.zeros_like(steps, dtype=torch.bool)
        paths = [path for path in next_inputs.values() if path is not None]
        if self.changed.intersection(paths):
            paths += [("next", *path) for path in self.ring.table.observations]
        paths = [table.windows[p].next_source if p in table.windows else p for p in paths]
        paths = [p for p in paths if table.has(p) and table.template(p).is_floating_point()]
        for start in range(0, len(steps) if paths else 0, _STEPS_AT_ONCE):
            for x in self._as_stored(
                steps[start : start + _STEPS_AT_ONCE], dict.fromkeys(paths)
            ).values():
                if x.numel():
                    result[start : start + _STEPS_AT_ONCE] |= x.isnan().view(len(x), -1).all(1)
        return result


def versions(data: TensorDictBase) -> dict[Path, tuple[Tensor, int]]:
    """Records each tensor and its count of in-place changes, for ``written_since``."""
    return {path: (x, compat.tensor_version(x)) for path, x in take_apart(data)[0].items()}


def written_since(before: Mapping[Path, tuple[Tensor, int]], data: TensorDictBase) -> Leaves:
    """Returns the entries that were added, replaced or changed in place since ``versions``."""
    return {
        path: x
        for path, x in take_apart(data)[0].items()
        if path not in before
        or x is not before[path][0]
        or compat.tensor_version(x) != before[path][1]
    }


def read_transforms(buffer: ReplayBuffer, keys: Keys) -> list[Transform]:
    """Returns the buffer's transforms, without the estimators and those that read scores."""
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
    """Returns a transform's "in_keys" or "out_keys", and the same keys under "next"."""
    paths = [as_path(key) for key in getattr(part, which, None) or ()]
    return {*paths, *[("next", *path) for path in paths]}

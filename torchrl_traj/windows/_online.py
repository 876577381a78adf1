"""History windows kept while acting."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj._checks import whole
from torchrl_traj.kernels import with_rank
from torchrl_traj.schema import (
    Groups,
    Key,
    Leaves,
    Path,
    assemble,
    check_fits,
    group_shape,
    show,
    take_apart,
    tensors_of,
    under,
)
from torchrl_traj.timeline import Stream, per_tensor


class Tail:
    """The newest entries of one stream, ``[*batch, entries, ...]``. It never changes in place."""

    def __init__(self, stream: Stream, like: Tensor, batch_dims: int, group_dims: int) -> None:
        self.stream, self.batch_dims, self.group_dims = stream, batch_dims, group_dims
        # A late stream's newest entry belongs to the step before.
        count = stream.length + stream.offset - stream.late
        self.entries = like.new_zeros(*like.shape[:batch_dims], count, *like.shape[batch_dims:])

    @property
    def newest(self) -> Tensor:
        return self.entries.select(self.batch_dims, -1)

    def push(self, entry: Tensor | None, only: Tensor | None = None) -> None:
        """Appends ``entry``, or zeros, to every lane or to ``only`` some."""
        old, axis = self.entries, self.batch_dims
        new = torch.cat([old.narrow(axis, 1, old.shape[axis] - 1), self._slot(entry)], axis)
        self.entries = new if only is None else new.where(with_rank(only, new.ndim), old)

    def restart(self, lanes: Tensor, entry: Tensor | None) -> None:
        """Makes ``entry`` the first of an episode in ``lanes``."""
        old, axis = self.entries, self.batch_dims
        slot = self._slot(None if self.stream.late else entry)
        if self.stream.repeat:
            new = slot.expand_as(old)
        else:
            new = torch.zeros_like(old)
            new.narrow(axis, -1, 1).copy_(slot)
        self.entries = new.where(with_rank(lanes.to(old.device), new.ndim), old)

    def window(self) -> Tensor:
        entries = self.entries.narrow(self.batch_dims, 0, self.stream.length).clone()
        return self.stream.shaped(entries, self.batch_dims, self.group_dims)

    def _slot(self, entry: Tensor | None) -> Tensor:
        like = self.newest
        entry = torch.zeros_like(like) if entry is None else entry.detach().to(like)
        return entry.reshape(like.shape).unsqueeze(self.batch_dims)


class StepWindows:
    """Windows for a loop that knows whole steps. ``example`` is one, as ``[lanes, ...]``."""

    def __init__(self, streams: Sequence[Stream], example: Leaves) -> None:
        self._tails = []
        for stream in per_tensor(streams, example, "the environment's steps"):
            require_known(stream, example)
            # Every stream with an offset is read after the step, as actions are.
            late = stream._replace(late=stream.offset > 0)
            self._tails.append(Tail(late, example[stream.source], 1, 0))

    def restart(self, lanes: Tensor, present: Leaves) -> Leaves:
        """The windows to act on, after episodes have begun in ``lanes``."""
        for tail in self._tails:
            tail.restart(lanes, present.get(tail.stream.source))
        return {tail.stream.out: tail.window() for tail in self._tails}

    def push(self, step: Leaves) -> Leaves:
        """The next windows of a step, by their keys under "next"."""
        for tail in self._tails:
            tail.push(step[tail.stream.source if tail.stream.offset else tail.stream.next_source])
        return {tail.stream.next_out: tail.window() for tail in self._tails}


def require_known(stream: Stream, paths: Collection[Path]) -> None:
    if not stream.offset and stream.next_source not in paths:
        raise ValueError(
            f"{show(stream.source)} is not an observation, so it is not known when the policy "
            f"acts. Use Window({stream.length}, offset=1)."
        )


class Stacker:
    """Made by :meth:`HistoryWindows.stacker`."""

    def __init__(self, streams: Sequence[Stream], num_envs: int) -> None:
        self._streams, self._lanes = streams, whole("num_envs", num_envs)
        self._tails: dict[Path, Tail] = {}
        self._groups: Groups = {}
        self._fresh: Tensor | None = torch.ones(self._lanes, dtype=torch.bool)

    def reset(self, mask: object = None) -> None:
        """The next ``push`` starts an episode in the lanes of a ``[num_envs]`` mask, or in all."""
        lanes = torch.ones(self._lanes) if mask is None else torch.as_tensor(mask)
        if lanes.numel() != self._lanes:
            raise ValueError(
                f"reset needs one flag for each of {self._lanes} environments, got shape "
                f"{list(lanes.shape)}."
            )
        lanes = lanes.reshape(-1) != 0
        self._fresh = lanes if self._fresh is None else lanes | self._fresh.to(lanes.device)

    def push(self, streams: Mapping[Key, object]) -> TensorDictBase:
        """Takes what is known just before acting, and returns the ``[num_envs]`` windows.

        Give each stream's newest ``[num_envs, ...]`` value: the present observation, and the
        *previous* step's action and ``("next", ...)`` entries, which are ignored in a lane that
        was just reset. A stream left out adds zeros. Its window is absent until it has been given
        once, since its shape is unknown.
        """
        sources = [stream.source for stream in self._streams]
        if isinstance(streams, TensorDictBase):  # It may hold a whole step.
            given, groups, _ = take_apart(streams)
            given = {path: given[path] for path in under(given, sources)}
        else:
            given = tensors_of(streams, {path: t.newest for path, t in self._tails.items()})
            groups = {}
        for path, entry in given.items():
            if not under([path], sources):
                known = ", ".join(map(show, sources))
                raise KeyError(f"push got {show(path)}, but the streams are {known}.")
            if entry.shape[:1] != (self._lanes,):
                raise ValueError(
                    f"{show(path)} has shape {list(entry.shape)}, but its leading dim must be "
                    f"num_envs={self._lanes}."
                )
            if path in self._tails:
                check_fits(path, entry, self._tails[path].newest, 1)

        present = [stream for stream in self._streams if under(given, [stream.source])]
        for stream in per_tensor(present, given, "the step"):
            if stream.source not in self._tails:
                extra = self._groups[stream.out[:-1]] = group_shape(groups, stream.source[:-1])
                self._tails[stream.source] = Tail(stream, given[stream.source], 1, len(extra))
        for path, tail in self._tails.items():
            tail.push(given.get(path))
            if self._fresh is not None:
                tail.restart(self._fresh, given.get(path))
        self._fresh = None
        windows = {tail.stream.out: tail.window() for tail in self._tails.values()}
        groups = {path: extra for path, extra in self._groups.items() if path}
        return assemble(windows, groups, [self._lanes], None)

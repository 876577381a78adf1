"""Keeps history windows up to date while a policy acts.

``StepWindows`` does so for our collector, ``Stacker`` for a hand-written loop, and
``HistoryTransform`` for a TorchRL environment. All three keep their values in ``Tail`` objects.

A *lane* is one environment of the batch. A *stream* is an entry that has a history window, and a
``Stream`` holds that window's settings. A stream is *late* if its value for a step arrives only
after the policy has acted, as an action or a reward does.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import Transform

from torchrl_traj.checks import integer
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import Key, Path, as_path, show
from torchrl_traj.ring.windows import Stream, per_tensor
from torchrl_traj.tensors import (
    Groups,
    Leaves,
    assemble,
    check_fits,
    group_shape,
    take_apart,
    tensors_of,
    under,
)


class Tail:
    """Holds the most recent values of one stream, as ``[*batch, steps, ...]``, oldest first.

    Each update replaces the tensor ``entries`` instead of changing it in place.

    Args:
        stream: the window's settings.
        like: one step's value, which gives the shape, dtype and device.
        batch_dims: the number of batch dims of ``like``.
        group_dims: the number of further batch dims of the entry's group, such as one for agents.
            The window's length dim comes after them.
    """

    def __init__(self, stream: Stream, like: Tensor, batch_dims: int, group_dims: int) -> None:
        self.stream, self.batch_dims, self.group_dims = stream, batch_dims, group_dims
        # A late stream's newest value is from the previous step, so it needs one value fewer.
        count = stream.length + stream.offset - stream.late
        self.entries = like.new_zeros(*like.shape[:batch_dims], count, *like.shape[batch_dims:])

    @property
    def newest(self) -> Tensor:
        return self.entries.select(self.batch_dims, -1)

    def push(self, entry: Tensor | None, only: Tensor | None = None) -> None:
        """Appends ``entry``, or zeros if it is None, in all lanes or those of the mask ``only``."""
        old, axis = self.entries, self.batch_dims
        new = torch.cat([old.narrow(axis, 1, old.shape[axis] - 1), self._as_one_step(entry)], axis)
        self.entries = new if only is None else new.where(with_rank(only, new.ndim), old)

    def restart(self, lanes: Tensor, entry: Tensor | None) -> None:
        """Starts an episode in the masked ``lanes``, with ``entry`` as its first value.

        A late stream has no value yet at that point, so it ignores ``entry`` and holds zeros.
        """
        old, axis = self.entries, self.batch_dims
        first = self._as_one_step(None if self.stream.late else entry)
        if self.stream.repeat:
            new = first.expand_as(old)
        else:
            new = torch.zeros_like(old)
            new.narrow(axis, -1, 1).copy_(first)
        self.entries = new.where(with_rank(lanes.to(old.device), new.ndim), old)

    def window(self) -> Tensor:
        """Returns a copy of the current window, in the shape that the policy sees."""
        entries = self.entries.narrow(self.batch_dims, 0, self.stream.length).clone()
        return self.stream.shaped(entries, self.batch_dims, self.group_dims)

    def _as_one_step(self, entry: Tensor | None) -> Tensor:
        """Returns ``entry``, or zeros, in the dtype and shape of one step of ``entries``."""
        like = self.newest
        entry = torch.zeros_like(like) if entry is None else entry.detach().to(like)
        return entry.reshape(like.shape).unsqueeze(self.batch_dims)


class StepWindows:
    """Keeps the windows for a loop that has whole steps, including their "next" entries.

    ``example`` is one such step, with ``[lanes, ...]`` entries, and gives the shapes and dtypes.
    """

    def __init__(self, streams: Sequence[Stream], example: Leaves) -> None:
        self._tails = []
        for stream in per_tensor(streams, example, "the environment's steps"):
            require_known(stream, example)
            # Every stream with an offset is treated as late: it is read after the step.
            late = stream._replace(late=stream.offset > 0)
            self._tails.append(Tail(late, example[stream.source], 1, 0))

    def restart(self, lanes: Tensor, present: Leaves) -> Leaves:
        """Starts episodes in the masked ``lanes``, and returns the windows to act on."""
        for tail in self._tails:
            tail.restart(lanes, present.get(tail.stream.source))
        return {tail.stream.out: tail.window() for tail in self._tails}

    def push(self, step: Leaves) -> Leaves:
        """Appends a finished step, and returns its next windows under their "next" keys."""
        for tail in self._tails:
            tail.push(step[tail.stream.source if tail.stream.offset else tail.stream.next_source])
        return {tail.stream.next_out: tail.window() for tail in self._tails}


def require_known(stream: Stream, paths: Collection[Path]) -> None:
    """Raises if a stream with offset 0 is not an observation, that is, has no "next" entry."""
    if not stream.offset and stream.next_source not in paths:
        raise ValueError(
            f"{show(stream.source)} is not an observation, so it is not known when the policy "
            f"acts. Use Window({stream.length}, offset=1)."
        )


class Stacker:
    """Keeps history windows in a hand-written loop. :meth:`HistoryWindows.stacker` builds it."""

    def __init__(self, streams: Sequence[Stream], num_envs: int) -> None:
        self._streams, self._lanes = streams, integer("num_envs", num_envs)
        self._tails: dict[Path, Tail] = {}
        self._groups: Groups = {}
        # A mask of the lanes in which the next ``push`` starts an episode, or None for no lane.
        self._fresh: Tensor | None = torch.ones(self._lanes, dtype=torch.bool)

    def reset(self, mask: object = None) -> None:
        """Makes the next ``push`` start a new episode.

        Args:
            mask: ``[num_envs]`` flags of the environments that were reset. None means all of them.
        """
        lanes = torch.ones(self._lanes) if mask is None else torch.as_tensor(mask)
        if lanes.numel() != self._lanes:
            raise ValueError(
                f"reset needs one flag for each of {self._lanes} environments, got shape "
                f"{list(lanes.shape)}."
            )
        lanes = lanes.reshape(-1) != 0
        self._fresh = lanes if self._fresh is None else lanes | self._fresh.to(lanes.device)

    def push(self, streams: Mapping[Key, object]) -> TensorDictBase:
        """Takes the values known just before acting, and returns the ``[num_envs]`` windows.

        Args:
            streams: the newest ``[num_envs, ...]`` value for each key. That is the current
                observation, but the *previous* step's action and ``("next", ...)`` entries, which
                are ignored in an environment that was just reset. If a key is left out, zeros are
                appended for it. Its window is absent until it has been given once, because its
                shape is unknown until then.
        """
        sources = [stream.source for stream in self._streams]
        # A TensorDict may hold a whole step, so entries without a window are ignored.
        if isinstance(streams, TensorDictBase):
            given, groups, _ = take_apart(streams)
            given = {path: given[path] for path in under(given, sources)}
        else:
            given = tensors_of(streams, {path: t.newest for path, t in self._tails.items()})
            groups = {}
        for path, entry in given.items():
            if not under([path], sources):
                known = ", ".join(map(show, sources))
                raise KeyError(
                    f"push got {show(path)}, which has no history window. The streams are {known}. "
                    "Leave it out, or add it to the HistoryWindows."
                )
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


class HistoryTransform(Transform):
    """An environment transform that adds history windows and ``is_init`` to each step.

    :meth:`HistoryWindows.transform` builds it.
    """

    def __init__(self, streams: Sequence[Stream]) -> None:
        super().__init__()
        self._streams = streams
        self._tails: list[Tail] = []

    def clone(self) -> HistoryTransform:
        return HistoryTransform(self._streams)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise TypeError(
            "history.transform() belongs to an environment, and cannot be called on stored steps. "
            "For those, use TrajectoryBuffer(history=history) or history.build(data)."
        )

    def _sources(self, observations: Composite) -> list[tuple[Stream, TensorSpec, int]]:
        """Returns each stream with its entry's spec and its group's number of extra batch dims."""
        env = self.parent
        found: dict[Path, tuple[TensorSpec, int]] = {}
        for prefixes, specs in (
            ([()], env.full_state_spec),
            ([()], env.full_action_spec),
            ([(), ("next",)], observations),
            ([("next",)], env.full_reward_spec),
            ([("next",)], env.full_done_spec),
        ):
            for key, spec in specs.items(True, True):
                path = as_path(key)
                group = specs[path[:-1]] if len(path) > 1 else specs
                for prefix in prefixes:
                    found[prefix + path] = spec, max(group.ndim - env.ndim, 0)
        where = "the environment's specs (declare a policy's output with TensorDictPrimer)"
        streams = per_tensor(self._streams, found, where)
        for stream in streams:
            require_known(stream, found)
        # Every stream with an offset is treated as late: it is read after the step.
        return [(s._replace(late=s.offset > 0), *found[s.source]) for s in streams]

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        if not self._streams:
            return observation_spec
        batch, device = self.parent.batch_size, observation_spec.device
        for stream, spec, group_dims in self._sources(observation_spec):
            for depth in range(1, len(stream.out)):
                if stream.out[:depth] not in observation_spec.keys(True):
                    shape = spec.shape[: len(batch) + group_dims]
                    observation_spec[stream.out[:depth]] = Composite(shape=shape, device=device)
            observation_spec[stream.out] = _window_spec(stream, spec, len(batch) + group_dims)
        if "is_init" not in observation_spec:
            observation_spec["is_init"] = Categorical(2, (*batch, 1), device, torch.bool)
        return observation_spec

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        if not self._streams:
            return tensordict_reset
        batch = tensordict_reset.batch_size
        if not self._tails or self._tails[0].entries.shape[: len(batch)] != batch:
            env = self.parent
            self._tails = [
                Tail(stream, spec.zero(batch[: len(batch) - env.ndim]), len(batch), group_dims)
                for stream, spec, group_dims in self._sources(env.full_observation_spec)
            ]
        lanes = self._lanes_to_reset(tensordict, batch)
        for tail in self._tails:
            tail.restart(lanes, tensordict_reset.get(tail.stream.source, None))
            tensordict_reset.set(tail.stream.out, tail.window())
        if tensordict_reset.get("is_init", None) is None:
            tensordict_reset.set("is_init", lanes.unsqueeze(-1))
        return tensordict_reset

    def _reset_on_native_autoreset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._reset(tensordict, tensordict_reset)

    def _lanes_to_reset(self, tensordict: TensorDictBase, batch: torch.Size) -> torch.Tensor:
        """Returns a mask of the lanes that are being reset.

        The environment's root reset signal takes precedence over those of its groups. Without any
        signal, all lanes are reset.
        """
        for key in sorted(map(as_path, self.parent.reset_keys), key=len):
            signal = tensordict.get(key, None)
            if signal is not None:
                return signal.reshape(*batch, -1).any(-1)
        return torch.ones(batch, dtype=torch.bool, device=tensordict.device)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        if not self._streams:
            return next_tensordict
        if not self._tails:
            raise RuntimeError(
                "The history is empty. Reset the environment before stepping it, and put "
                "history.transform() after any transform that steps it, like FrameSkipTransform."
            )
        stepping = tensordict.get("_step", None)
        for tail in self._tails:
            source = tail.stream.source
            if source[0] == "next":
                entry = next_tensordict.get(source[1:], None)
            else:
                entry = (tensordict if tail.stream.offset else next_tensordict).get(source, None)
            tail.push(entry, stepping)
            next_tensordict.set(tail.stream.out, tail.window())
        if next_tensordict.get("is_init", None) is None:
            shape = (*next_tensordict.batch_size, 1)
            device = next_tensordict.device
            next_tensordict.set("is_init", torch.zeros(shape, dtype=torch.bool, device=device))
        return next_tensordict


def _window_spec(stream: Stream, spec: TensorSpec, axis: int) -> TensorSpec:
    """Returns the spec of a window, given its entry's ``spec`` and the ``axis`` of its length."""

    def widened(x: torch.Tensor) -> torch.Tensor:
        x = x.expand(spec.shape)
        if stream.squeeze and stream.length == 1:
            return x.clone()
        return torch.stack([x] * stream.length, axis)

    shape = widened(spec.zero()).shape
    if isinstance(spec, Bounded):  # The zeros of the padding may lie outside the entry's bounds.
        low, high = spec.space.low.clamp(max=0), spec.space.high.clamp(min=0)
        return Bounded(widened(low), widened(high), shape, spec.device, spec.dtype)
    if type(spec) is Categorical or spec.dtype is torch.bool:
        count = 2 if spec.dtype is torch.bool else spec.space.n
        return Categorical(count, shape, spec.device, spec.dtype)
    return Unbounded(shape, spec.device, spec.dtype)

"""History windows as a TorchRL environment transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import Transform

from torchrl_traj.schema import Path, as_path
from torchrl_traj.timeline import Stream, per_tensor
from torchrl_traj.windows._online import Tail, require_known


class HistoryTransform(Transform):
    """Made by :meth:`HistoryWindows.transform`."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        super().__init__()
        self._streams = streams
        self._tails: list[Tail] = []

    def clone(self) -> HistoryTransform:
        return HistoryTransform(self._streams)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise TypeError(
            "history.transform() belongs to an environment. For stored steps, use "
            "TrajectoryBuffer(history=history) or history.build(data)."
        )

    def _sources(self, observations: Composite) -> list[tuple[Stream, Any, int]]:
        """Each stream, with the spec of its entry and the extra batch dims of its group."""
        env = self.parent
        found: dict[Path, tuple[Any, int]] = {}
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
        # Here every stream with an offset is read after the step, as actions are.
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
        """The environment's own reset signal, which outranks those of its groups."""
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


def _window_spec(stream: Stream, spec: Any, axis: int) -> Any:
    def widened(x: torch.Tensor) -> torch.Tensor:
        x = x.expand(spec.shape)
        if stream.squeeze and stream.length == 1:
            return x.clone()
        return torch.stack([x] * stream.length, axis)

    shape = widened(spec.zero()).shape
    if isinstance(spec, Bounded):  # Padding may lie outside the entry's own bounds.
        low, high = spec.space.low.clamp(max=0), spec.space.high.clamp(min=0)
        return Bounded(widened(low), widened(high), shape, spec.device, spec.dtype)
    if type(spec) is Categorical or spec.dtype is torch.bool:
        count = 2 if spec.dtype is torch.bool else spec.space.n
        return Categorical(count, shape, spec.device, spec.dtype)
    return Unbounded(shape, spec.device, spec.dtype)

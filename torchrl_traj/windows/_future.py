"""The description of windows that look ahead."""

from __future__ import annotations

from collections.abc import Mapping

from tensordict import TensorDictBase

from torchrl_traj._checks import MOST_STEPS, whole
from torchrl_traj.schema import DEFAULT_KEYS, Key, Keys, as_path, checked_keys, show, under
from torchrl_traj.timeline import Future
from torchrl_traj.windows._build import build


class FutureWindows:
    """Windows over a step and those after it, such as chunks of actions.

    The window of ``x`` is ``x_future``, shaped ``[*batch, n, *entry]``. Past its segment's end it
    repeats the last real entry, and ``x_future_mask``, shaped ``[*batch, n]``, is False. Pass this
    as ``TrajectoryBuffer(future=...)`` to get the windows with each read.

    Args:
        streams: the length n for each key.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

    Example:
        >>> data = FutureWindows({"observation": 3}).build(rollout(lanes=1, steps=3))  # 1, 2, 3
        >>> data["observation_future"][0, 1, :, 0], data["observation_future_mask"][0, 1]
        (tensor([2., 3., 3.]), tensor([ True,  True, False]))
    """

    def __init__(self, streams: Mapping[Key, int], *, keys: Keys | None = None) -> None:
        if not isinstance(streams, Mapping):
            raise TypeError(f"streams must map keys to lengths, got {type(streams).__name__}.")
        self.keys = checked_keys(keys)
        self._given = {
            key: whole(f"The length of {key!r}", n, most=MOST_STEPS) for key, n in streams.items()
        }
        taken = [as_path(key) for key in streams]
        for future in futures_of(self):
            if clash := under(taken, [future.out, future.mask]):
                raise ValueError(
                    f"Two entries would be named {show(clash[0])}. Leave one stream out."
                )
            taken += future.out, future.mask

    def build(self, data: TensorDictBase, index: object = None) -> TensorDictBase:
        """A ``[B, T]`` rollout, or ``data[index]``, with windows. ``data`` is left as it is."""
        keys = self.keys or DEFAULT_KEYS
        return build(data, index, keys, "FutureWindows.build", (), futures=futures_of(self))

    def __repr__(self) -> str:
        return f"FutureWindows({self._given!r})"


def futures_of(windows: FutureWindows | None) -> list[Future]:
    result = []
    for key, length in windows._given.items() if windows else ():
        source = as_path(key)
        *group, name = source[1:] if source[0] == "next" and len(source) > 1 else source
        result.append(
            Future(source, (*group, f"{name}_future"), (*group, f"{name}_future_mask"), length)
        )
    return result

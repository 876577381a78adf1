"""``HistoryWindows``: a step and those before it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from tensordict import TensorDictBase

from torchrl_traj.checks import MOST_STEPS, one_of, whole
from torchrl_traj.keys import DEFAULT_KEYS, Key, Keys, as_path, checked_keys, paths_of, show
from torchrl_traj.ring.windows import Stream
from torchrl_traj.saving.state import State
from torchrl_traj.windows.acting import HistoryTransform, Stacker
from torchrl_traj.windows.build import build

# Window: the description of one history window.


@dataclasses.dataclass(frozen=True)
class Window:
    """The entries of a stream at t-offset-length+1 ... t-offset, oldest first.

    Args:
        length: how many entries. The window is shaped ``[*batch, length, *entry]``.
        offset: how many steps before the present the window ends.
        out_key: by default ``<last part of the key>_history``, in the stream's group.
        squeeze: leave out the length axis when it is 1.

    Example:
        >>> HistoryWindows({"action": Window(2, offset=1)}).max_reach
        2
    """

    length: int
    offset: int = 0
    _: dataclasses.KW_ONLY
    out_key: Key | None = None
    squeeze: bool = True

    def __post_init__(self) -> None:
        self.__dict__["length"] = whole("length", self.length, most=MOST_STEPS)
        self.__dict__["offset"] = whole("offset", self.offset, 0, MOST_STEPS)
        if self.out_key is not None and as_path(self.out_key)[0] == "next":
            raise ValueError(f"out_key={self.out_key!r} must not lie under 'next'.")


# The description of a set of history windows, and the ways to get them.


class HistoryWindows:
    """Windows over recent steps, the same bit for bit when acting and when learning.

    The window of ``x`` is ``x_history``, and ``("next", "x_history")`` is the one that the policy
    would see next if the episode went on. Pass this as ``TrajectoryBuffer(history=...)`` to store
    no window and rebuild them on each read.

    Args:
        streams: a ``Window`` or a length for each key. Actions and ``("next", ...)`` keys are not
            known when the policy acts, so their offset is at least 1, and 1 for a bare length.
        pad: before an episode's start, "zeros", or "repeat" the first entry of offset-0 streams.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

    Example:
        >>> history = HistoryWindows({"observation": 3})
        >>> data = history.build(rollout(lanes=1, steps=2))  # observations 1, 2
        >>> data["observation_history"][0, 0, :, 0], data["next", "observation_history"][0, 0, :, 0]
        (tensor([0., 0., 1.]), tensor([0., 1., 2.]))
    """

    def __init__(
        self, streams: Mapping[Key, Window | int], pad: str = "zeros", *, keys: Keys | None = None
    ) -> None:
        if not isinstance(streams, Mapping):
            raise TypeError(f"streams must map keys to windows, got {type(streams).__name__}.")
        self._pad = one_of("pad", pad, ("zeros", "repeat"))
        self._keys = checked_keys(keys)
        self._given = dict(streams)
        self._streams = tuple(self._settle(key, window) for key, window in streams.items())
        taken = [stream.source for stream in self._streams]
        for stream in self._streams:
            if stream.out in taken:
                raise ValueError(
                    f"The window of {show(stream.source)} would overwrite {show(stream.out)}. "
                    "Give it another name with Window(..., out_key=...)."
                )
            taken.append(stream.out)

    def _settle(self, key: Key, window: Window | int) -> Stream:
        source = as_path(key)
        actions = paths_of(self._keys or DEFAULT_KEYS, "action")
        late = source[0] == "next" or "action" in source or source in actions
        if not isinstance(window, Window):
            window = Window(window, offset=int(late))
        if late and not window.offset:
            raise ValueError(
                f"{show(source)} is not known when the policy acts, so its window needs an offset "
                f"of at least 1, got 0. Use Window({window.length}, offset=1)."
            )
        group = source[1:-1] if source[0] == "next" else source[:-1]
        out = as_path(window.out_key or (*group, f"{source[-1]}_history"))
        repeat = self._pad == "repeat" and not window.offset
        return Stream(source, out, window.length, window.offset, window.squeeze, repeat, late)

    @property
    def max_reach(self) -> int:
        """How many steps back the windows look: the greatest ``offset + length - 1``."""
        return max((stream.reach for stream in self._streams), default=0)

    def transform(self) -> HistoryTransform:
        """A new environment transform that gives the policy its windows and ``is_init``.

        Append it after any transform that changes a stream.
        """
        return HistoryTransform(self._streams)

    def stacker(self, num_envs: int) -> Stacker:
        """Windows for a hand-written loop over ``num_envs`` environments.

        Example:
            >>> stacker = HistoryWindows({"observation": 2, "action": 1}).stacker(1)
            >>> _ = stacker.push({"observation": [1.0]})
            >>> windows = stacker.push({"observation": [2.0], "action": [7]})  # the last action
            >>> windows["observation_history"], windows["action_history"]
            (tensor([[1., 2.]]), tensor([7]))
        """
        return Stacker(self._streams, num_envs)

    def build(self, data: TensorDictBase, index: object = None) -> TensorDictBase:
        """A ``[B, T]`` rollout, or ``data[index]``, with windows. ``data`` is left as it is.

        A step whose windows reach past a missing link, other than its episode's start, has its
        mask False.
        """
        if not self._streams:
            return data.copy() if index is None else data[index]
        return build(data, index, self._keys or DEFAULT_KEYS, "HistoryWindows.build", self._streams)

    def __getstate__(self) -> State:
        return {name: x for name, x in vars(self).items() if name != "_streams"}  # a subclass's too

    def __setstate__(self, state: State) -> None:
        self.__dict__.update(state)
        HistoryWindows.__init__(self, state["_given"], state["_pad"], keys=state["_keys"])

    def __repr__(self) -> str:
        return f"HistoryWindows({self._given!r}, pad={self._pad!r})"


def keys_of(history: HistoryWindows | None) -> Keys | None:
    return None if history is None else history._keys


def streams_of(history: HistoryWindows | None, keys: Keys) -> tuple[Stream, ...]:
    """The streams of ``history``, under a buffer's keys unless it has its own."""
    if history is None:
        return ()
    return HistoryWindows(history._given, history._pad, keys=history._keys or keys)._streams

"""``HistoryWindows`` and ``Window``, which describe windows over a step and the steps before it.

A *stream* is an entry that has a history window. The ``Stream`` record holds its window's settings,
with all defaults filled in.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from tensordict import TensorDictBase

from torchrl_traj.checks import MOST_STEPS, integer, one_of
from torchrl_traj.keys import DEFAULT_KEYS, Key, Keys, as_path, checked_keys, paths_of, show
from torchrl_traj.ring.windows import Stream
from torchrl_traj.saving.state import State
from torchrl_traj.windows.acting import HistoryTransform, Stacker
from torchrl_traj.windows.build import build


@dataclasses.dataclass(frozen=True)
class Window:
    """Describes the history window of one entry.

    At step t, the window holds the entry's values at steps ``t - offset - length + 1`` to
    ``t - offset``, oldest first.

    Args:
        length: the number of steps in the window, which has shape ``[*batch, length, *entry]``.
        offset: how many steps before the current one the window ends.
        out_key: the key of the window. By default it is ``<last part of the key>_history``, in the
            same group as the entry.
        squeeze: whether to leave out the length dim when ``length`` is 1.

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
        self.__dict__["length"] = integer("length", self.length, most=MOST_STEPS)
        self.__dict__["offset"] = integer("offset", self.offset, 0, MOST_STEPS)
        if self.out_key is not None and as_path(self.out_key)[0] == "next":
            raise ValueError(
                f"out_key={self.out_key!r} must not lie under 'next', because the next step's "
                "window is written there automatically. Leave 'next' out of the key."
            )


class HistoryWindows:
    """Describes windows over recent steps, which are bitwise equal when acting and when learning.

    The window of an entry ``x`` is named ``x_history``. ``("next", "x_history")`` is the window
    that the policy would see at the next step if the episode went on. Pass this object as
    ``TrajectoryBuffer(history=...)``, and the buffer rebuilds the windows at each read instead of
    storing them.

    Args:
        streams: a mapping from each entry's key to a :class:`Window` or a length. Actions and
            ``("next", ...)`` entries are not yet known when the policy acts, so their offset must
            be at least 1. If only a length is given for them, the offset is 1.
        pad: what fills the part of a window that lies before the episode's start. "zeros" fills it
            with zeros. "repeat" repeats the episode's first value in windows with offset 0, and
            uses zeros in the others.
        keys: the names of the data's entries. By default, those of the ``TrajectoryBuffer`` are
            used.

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
            raise TypeError(
                f"streams must map keys to windows or lengths, as in {{'observation': 4}}, got "
                f"{type(streams).__name__}."
            )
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
        """Returns the ``Stream`` for one key, with its default offset and output key filled in."""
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
        """The number of steps that the windows look back: the largest ``offset + length - 1``."""
        return max((stream.reach for stream in self._streams), default=0)

    def transform(self) -> HistoryTransform:
        """Returns a new environment transform that gives the policy its windows and ``is_init``.

        Append it after any transform that changes an entry from which a window is built.
        """
        return HistoryTransform(self._streams)

    def stacker(self, num_envs: int) -> Stacker:
        """Returns an object that keeps the windows in a hand-written environment loop.

        Call its ``push`` before each action, and its ``reset`` when environments are reset.

        Args:
            num_envs: the number of environments that the loop steps together.

        Example:
            >>> stacker = HistoryWindows({"observation": 2, "action": 1}).stacker(1)
            >>> _ = stacker.push({"observation": [1.0]})
            >>> windows = stacker.push({"observation": [2.0], "action": [7]})  # the last action
            >>> windows["observation_history"], windows["action_history"]
            (tensor([[1., 2.]]), tensor([7]))
        """
        return Stacker(self._streams, num_envs)

    def build(self, data: TensorDictBase, index: object = None) -> TensorDictBase:
        """Returns a rollout with the windows added. ``data`` itself is not changed.

        A step's mask is set to False if its windows need earlier steps of its episode that are
        missing, as when the rollout begins in the middle of an episode. Windows that reach before
        the episode's start are padded, and stay valid.

        Args:
            data: a ``[B, T]`` rollout.
            index: if given, only the steps ``data[index]`` are returned. Their windows still come
                from the whole rollout.
        """
        if not self._streams:
            return data.copy() if index is None else data[index]
        return build(data, index, self._keys or DEFAULT_KEYS, "HistoryWindows.build", self._streams)

    def __getstate__(self) -> State:
        # Keep a subclass's attributes too. ``__setstate__`` rebuilds ``_streams``.
        return {name: x for name, x in vars(self).items() if name != "_streams"}

    def __setstate__(self, state: State) -> None:
        self.__dict__.update(state)
        HistoryWindows.__init__(self, state["_given"], state["_pad"], keys=state["_keys"])

    def __repr__(self) -> str:
        return f"HistoryWindows({self._given!r}, pad={self._pad!r})"


def keys_of(history: HistoryWindows | None) -> Keys | None:
    """Returns the ``Keys`` that ``history`` was built with, or None if it has none."""
    return None if history is None else history._keys


def streams_of(history: HistoryWindows | None, keys: Keys) -> tuple[Stream, ...]:
    """Returns the streams of ``history``, using a buffer's ``keys`` unless it has its own."""
    if history is None:
        return ()
    return HistoryWindows(history._given, history._pad, keys=history._keys or keys)._streams

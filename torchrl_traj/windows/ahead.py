"""Describes what a read takes from other steps: future windows, offsets and n-step transitions.

None of them reaches outside the step's *segment*, which is its episode, or the unbroken part of
that episode that is stored. An ``OffsetWindow`` describes the window of one entry, as a list of
offsets from the step.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.checks import MOST_STEPS, Checked, integer, one_of, zero_to_one
from torchrl_traj.kernels.jobs import ONE_STEP, Lookahead
from torchrl_traj.keys import (
    DEFAULT_KEYS,
    Key,
    Keys,
    Path,
    as_path,
    checked_keys,
    keys_attribute,
    show,
)
from torchrl_traj.ring.windows import OffsetWindow
from torchrl_traj.tensors import under
from torchrl_traj.windows.build import build

_MOST_OFFSETS = 1 << 16


class FutureWindows:
    """Describes windows over a step and the steps after it, such as chunks of actions.

    The window of an entry ``x`` is named ``x_future``, and has shape ``[*batch, n, *entry]``. Past
    the end of the episode, or of the part of it that is stored, the window repeats the last real
    value, and ``x_future_mask``, of shape ``[*batch, n]``, is False. Pass this object as
    ``TrajectoryBuffer(future=...)`` to get the windows with each read.

    Args:
        streams: a mapping from each entry's key to the length n of its window.
        keys: the names of the data's entries. By default, those of the ``TrajectoryBuffer`` are
            used.

    Example:
        >>> data = FutureWindows({"observation": 3}).build(rollout(lanes=1, steps=3))  # 1, 2, 3
        >>> data["observation_future"][0, 1, :, 0], data["observation_future_mask"][0, 1]
        (tensor([2., 3., 3.]), tensor([ True,  True, False]))
    """

    def __init__(self, streams: Mapping[Key, int], *, keys: Keys | None = None) -> None:
        if not isinstance(streams, Mapping):
            raise TypeError(
                f"streams must map keys to window lengths, as in {{'action': 16}}, got "
                f"{type(streams).__name__}."
            )
        self.keys = checked_keys(keys)
        self._given = {
            key: integer(f"The length of {key!r}", n, most=MOST_STEPS) for key, n in streams.items()
        }
        offset_windows_of(self)  # This raises if two windows would have the same name.

    def build(self, data: TensorDictBase, index: object = None) -> TensorDictBase:
        """Returns a rollout with the windows added. ``data`` itself is not changed.

        Args:
            data: a ``[B, T]`` rollout.
            index: if given, only the steps ``data[index]`` are returned. Their windows still come
                from the whole rollout.
        """
        keys = self.keys or DEFAULT_KEYS
        return build(
            data, index, keys, "FutureWindows.build", (), offset_windows=offset_windows_of(self)
        )

    def __repr__(self) -> str:
        return f"FutureWindows({self._given!r})"


Offsets = dict[Key, tuple[int, ...]]


def checked_offsets(offsets: Mapping[Key, Iterable[int]] | None) -> Offsets:
    """Validates a buffer's ``offsets`` argument, and returns a tuple of ints for each key."""
    if offsets is None:
        return {}
    if not isinstance(offsets, Mapping):
        raise TypeError(f"offsets must map keys to lists of steps, got {type(offsets).__name__}.")
    return {key: _steps(key, given) for key, given in offsets.items()}


def _steps(key: Key, given: Iterable[int]) -> tuple[int, ...]:
    """Validates the offsets that were given for one key, and returns them as a tuple of ints."""
    name = f"offsets[{key!r}]"
    given = given.tolist() if isinstance(given, Tensor) else given
    if not isinstance(given, Iterable):
        raise TypeError(f"{name} must list its steps, such as range(16), got {given!r}.")
    if not 0 < len(steps := list(islice(given, _MOST_OFFSETS + 1))) <= _MOST_OFFSETS:
        raise ValueError(
            f"{name} must list from 1 to {_MOST_OFFSETS} steps, but it has "
            f"{'more' if steps else 'none'}."
        )
    if any(isinstance(x, float) for x in steps):
        raise TypeError(
            f"{name} contains a float, but offsets are whole numbers of steps. For an offset of t "
            "seconds, give round(t * fps)."
        )
    return tuple(integer(f"Each of {name}", x, -MOST_STEPS, MOST_STEPS) for x in steps)


def offset_windows_of(
    future: FutureWindows | None, offsets: Offsets | None = None
) -> list[OffsetWindow]:
    """Returns an ``OffsetWindow`` for each future window and offset window. Raises if names clash.

    A future window of n steps is the window at the offsets ``range(n)``.
    """
    lengths = future._given if future else {}
    offset_windows = [_offset_window(key, "future", range(n)) for key, n in lengths.items()]
    offset_windows += [
        _offset_window(key, "window", steps) for key, steps in (offsets or {}).items()
    ]
    taken = [window.source for window in offset_windows]
    for window in offset_windows:
        if clash := under(taken, [window.out, window.mask]):
            raise ValueError(
                f"Two entries would be named {show(clash[0])}, because a window or its mask has "
                "the same name as another window or as an entry that a window reads. Leave one of "
                "the windows out."
            )
        taken += window.out, window.mask
    return offset_windows


def _offset_window(key: Key, suffix: str, offsets: Sequence[int]) -> OffsetWindow:
    """Returns the window of ``key``, whose output ``<name>_<suffix>`` never lies under "next"."""
    source = as_path(key)
    *group, name = source[1:] if source[0] == "next" and len(source) > 1 else source
    return OffsetWindow(
        source, (*group, f"{name}_{suffix}"), (*group, f"{name}_{suffix}_mask"), offsets
    )


class NStep:
    """Describes n-step transitions, which are computed when steps are read.

    A transition covers k <= n consecutive steps. It is shorter than n if the episode, or the part
    of it that is stored, ends first. The last of the k steps is called the *endpoint*.

    The reward becomes the discounted sum over the k steps. Every other ``"next"`` entry, including
    flags and windows, is taken from the endpoint. So is an entry ``next_x`` that lies beside an
    entry ``x`` at the root. ``steps_to_next_obs`` holds k, in the shape of the reward, and
    ``endpoint_index`` holds the position of the endpoint. TorchRL's losses then bootstrap with
    ``gamma ** k``, so give them the same gamma.

    The attributes ``n`` and ``gamma`` may be changed at any time.

    Args:
        n: the largest number of steps in a transition.
        gamma: the discount factor.
        incomplete: what to do with a step for which k < n although its endpoint is not terminated.
            "shorten" uses the shorter transition, and "drop" leaves the step out.
        sums: further entries, or groups of entries, to sum in the same way as the reward, such as
            ``[("next", "cost")]``.
        keys: the names of the data's entries. By default, those of the ``TrajectoryBuffer`` are
            used.

    Example:
        >>> data = NStep(2, gamma=0.5).build(rollout(lanes=1, steps=3))  # rewards of 1
        >>> data["next", "reward"].flatten(), data["steps_to_next_obs"].flatten()
        (tensor([1.5000, 1.5000, 1.0000]), tensor([2, 2, 1]))
    """

    n = Checked(partial(integer, most=MOST_STEPS))
    gamma = Checked(zero_to_one)
    incomplete = Checked(partial(one_of, choices=("shorten", "drop")))
    keys = keys_attribute()
    _sums: tuple[Path, ...] = ()

    def __init__(
        self,
        n: int,
        gamma: float,
        incomplete: str = "shorten",
        *,
        sums: Sequence[Key] = (),
        keys: Keys | None = None,
    ) -> None:
        self.n, self.gamma, self.incomplete, self.keys = n, gamma, incomplete, keys
        self._sums = tuple(map(as_path, [sums] if isinstance(sums, str) else sums))
        if ("next",) in self._sums:
            raise ValueError(
                f"sums takes a list of keys, such as [('next', 'cost')], got {sums}, which names "
                "all of 'next'. Put a single nested key inside a list."
            )

    @property
    def sums(self) -> tuple[Path, ...]:
        """The keys of the entries that are summed in addition to the reward."""
        return self._sums

    def build(self, data: TensorDictBase, index: object = None) -> TensorDictBase:
        """Returns the n-step transitions of a rollout. ``data`` itself is not changed.

        In the result, ``endpoint_index`` is the endpoint's index along the time dim. Steps that
        ``incomplete="drop"`` leaves out are still present, but their mask is False.

        Args:
            data: a ``[B, T]`` rollout.
            index: if given, only the transitions that start at ``data[index]`` are returned.
        """
        keys = self.keys or DEFAULT_KEYS
        return build(data, index, keys, "NStep.build", (), lookahead(self), sums=self._sums)

    def __repr__(self) -> str:
        sums = f", sums={list(self._sums)}" if self._sums else ""
        return f"NStep(n={self.n}, gamma={self.gamma}, incomplete={self.incomplete!r}{sums})"


def lookahead(n_step: NStep | None) -> Lookahead:
    """Returns the current n-step settings in the form that the kernels take."""
    if n_step is None:
        return ONE_STEP
    return Lookahead(n_step.n, n_step.gamma, drop=n_step.incomplete == "drop")


def horizon(n_step: NStep | None) -> int:
    """Returns how many steps, counting itself, a step needs in order to be drawn; 0 if no limit."""
    return n_step.n if n_step is not None and n_step.incomplete == "drop" else 0

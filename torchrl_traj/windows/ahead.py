"""``FutureWindows``, ``offsets`` and ``NStep``: what a step takes from its segment."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.checks import MOST_STEPS, Checked, one_of, unit, whole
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
from torchrl_traj.ring.windows import Span
from torchrl_traj.tensors import under
from torchrl_traj.windows.build import build

_MOST_OFFSETS = 1 << 16

# The description of windows that look ahead, or lie at offsets.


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
        spans_of(self)  # Raises if two windows would have one name.

    def build(self, data: TensorDictBase, index: object = None) -> TensorDictBase:
        """A ``[B, T]`` rollout, or ``data[index]``, with windows. ``data`` is left as it is."""
        keys = self.keys or DEFAULT_KEYS
        return build(data, index, keys, "FutureWindows.build", (), spans=spans_of(self))

    def __repr__(self) -> str:
        return f"FutureWindows({self._given!r})"


Offsets = dict[Key, tuple[int, ...]]


def checked_offsets(offsets: Mapping[Key, Iterable[int]] | None) -> Offsets:
    if offsets is None:
        return {}
    if not isinstance(offsets, Mapping):
        raise TypeError(f"offsets must map keys to lists of steps, got {type(offsets).__name__}.")
    return {key: _steps(key, given) for key, given in offsets.items()}


def _steps(key: Key, given: Iterable[int]) -> tuple[int, ...]:
    name = f"offsets[{key!r}]"
    given = given.tolist() if isinstance(given, Tensor) else given
    if not isinstance(given, Iterable):
        raise TypeError(f"{name} must list its steps, such as range(16), got {given!r}.")
    if not 0 < len(steps := list(islice(given, _MOST_OFFSETS + 1))) <= _MOST_OFFSETS:
        raise ValueError(f"{name} must have from 1 to {_MOST_OFFSETS} steps.")
    if any(isinstance(x, float) for x in steps):
        raise TypeError(f"{name} counts steps. For t seconds, give round(t * fps).")
    return tuple(whole(f"Each of {name}", x, -MOST_STEPS, MOST_STEPS) for x in steps)


def spans_of(future: FutureWindows | None, offsets: Offsets | None = None) -> list[Span]:
    """A future window of n steps is the one at the offsets ``range(n)``."""
    lengths = future._given if future else {}
    spans = [_span(key, "future", range(n)) for key, n in lengths.items()]
    spans += [_span(key, "window", steps) for key, steps in (offsets or {}).items()]
    taken = [span.source for span in spans]
    for span in spans:
        if clash := under(taken, [span.out, span.mask]):
            raise ValueError(f"Two entries would be named {show(clash[0])}. Leave one stream out.")
        taken += span.out, span.mask
    return spans


def _span(key: Key, suffix: str, offsets: Sequence[int]) -> Span:
    source = as_path(key)
    *group, name = source[1:] if source[0] == "next" and len(source) > 1 else source
    return Span(source, (*group, f"{name}_{suffix}"), (*group, f"{name}_{suffix}_mask"), offsets)


# The description of n-step transitions.


class NStep:
    """n-step transitions, made when steps are read. ``n`` and ``gamma`` may be set at any time.

    From each step it follows links for k <= n steps in all, to an endpoint. The reward becomes the
    discounted sum. Every other ``"next"`` entry (flags and windows too) is the endpoint's, as is a
    ``next_x`` beside ``x`` at the root. ``steps_to_next_obs`` is k, shaped like the reward, and
    ``endpoint_index`` says where the endpoint is. TorchRL's losses then bootstrap with
    ``gamma ** k``, so give them the same gamma.

    Args:
        n: the most steps to take.
        gamma: the discount.
        incomplete: where k < n and the endpoint is not terminated, "shorten" or "drop" the step.
        sums: further entries or groups to sum as the reward is, such as ``[("next", "cost")]``.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

    Example:
        >>> data = NStep(2, gamma=0.5).build(rollout(lanes=1, steps=3))  # rewards of 1
        >>> data["next", "reward"].flatten(), data["steps_to_next_obs"].flatten()
        (tensor([1.5000, 1.5000, 1.0000]), tensor([2, 2, 1]))
    """

    n = Checked(partial(whole, most=MOST_STEPS))
    gamma = Checked(unit)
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
            raise ValueError(f"sums takes a list of keys, such as [('next', 'cost')], got {sums}.")

    @property
    def sums(self) -> tuple[Path, ...]:
        """The further entries that are summed."""
        return self._sums

    def build(self, data: TensorDictBase, index: object = None) -> TensorDictBase:
        """The n-step transitions of a ``[B, T]`` rollout, or of ``data[index]``.

        ``endpoint_index`` is the endpoint's time index. Dropped steps have their mask False.
        """
        keys = self.keys or DEFAULT_KEYS
        return build(data, index, keys, "NStep.build", (), lookahead(self), sums=self._sums)

    def __repr__(self) -> str:
        sums = f", sums={list(self._sums)}" if self._sums else ""
        return f"NStep(n={self.n}, gamma={self.gamma}, incomplete={self.incomplete!r}{sums})"


def lookahead(n_step: NStep | None) -> Lookahead:
    if n_step is None:
        return ONE_STEP
    return Lookahead(n_step.n, n_step.gamma, drop=n_step.incomplete == "drop")


def horizon(n_step: NStep | None) -> int:
    """How many steps, from itself on, a step needs to be drawn."""
    return n_step.n if n_step is not None and n_step.incomplete == "drop" else 0

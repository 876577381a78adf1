"""``Reader``: what each function of ``torchrl_traj.read`` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

Episode = dict[str, Any]  # Arrays and text, which may be nested, with time as the first axis.


class Reader:
    """The episodes of a dataset. Each iteration reads them anew, one at a time.

    Args:
        episodes: a function that yields the episodes in order.
        lengths: a function that gives each episode's number of steps, or a little more, without
            reading the steps. With it, ``from_episodes`` can choose a capacity and then stream.
    """

    def __init__(
        self,
        episodes: Callable[[], Iterator[Episode]],
        lengths: Callable[[], Iterable[int]] | None = None,
    ) -> None:
        self._episodes, self.lengths = episodes, lengths

    def __iter__(self) -> Iterator[Episode]:
        return self._episodes()

"""``Reader``, the iterable of episodes that each function of ``torchrl_traj.read`` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

# An episode is a dict, possibly nested, of arrays and text whose first axis is time.
Episode = dict[str, Any]


class Reader:
    """An iterable over the episodes of a dataset. Each pass reads them again, one at a time.

    Args:
        episodes: a function that yields the episodes in order.
        lengths: a function that returns each episode's number of steps, or a slightly larger
            number, without reading the steps. It lets ``from_episodes`` choose a capacity and then
            stream the episodes, instead of holding them all in memory.
    """

    def __init__(
        self,
        episodes: Callable[[], Iterator[Episode]],
        lengths: Callable[[], Iterable[int]] | None = None,
    ) -> None:
        self._episodes, self.lengths = episodes, lengths

    def __iter__(self) -> Iterator[Episode]:
        return self._episodes()

"""What the read kernels are told about a goal, and what they find out.

A *state* is ``2 * step`` for that step's own entry, and ``2 * step + 1`` for its next one. All back
ends make the same random numbers, by SplitMix64 (Steele, Lea and Flood, 2014), from a read's seed.
"""

from __future__ import annotations

from typing import NamedTuple

KEPT = -1  # in place of a state: the step keeps the goal that is stored
WHOLE = 1 << 53  # Shares and uniform numbers count in parts of this.
SCALE_UNIT = 1 << 20
MOST_TRIES = 1 << 24  # If so many proposals are all padding, a random goal is the step's own state.
INCREMENT, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class Aim(NamedTuple):
    """How one goal is chosen. Each share is the sum of itself and those before it."""

    keep: int = 0
    current: int = 0
    future: int = 0
    final: int = 0
    episode: int = 0  # The rest is the share of random goals.
    scale: int = 0  # -SCALE_UNIT / log(discount) for geometric futures, or 0 for uniform ones
    steps: int = 0  # If not 0, the goal lies so far ahead. Its share is ``final``.
    before: int = -1  # the position of an earlier goal that it may not pass
    has_next: int = 0  # Its source has next entries.
    needs_history: int = 0  # Its source is a window, which only usable steps have.

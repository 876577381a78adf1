"""``Window``: the description of one history window."""

from __future__ import annotations

import dataclasses

from torchrl_traj._checks import MOST_STEPS, whole
from torchrl_traj.schema import Key, as_path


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

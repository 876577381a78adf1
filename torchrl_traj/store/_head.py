"""Where the write head is: by our own counters, or by TorchRL's."""

from __future__ import annotations

from torchrl_traj.kernels import Head
from torchrl_traj.store._values import Counters
from torchrl_traj.timeline import Table


def head_of(now: Counters, table: Table, horizon: int = 0) -> Head:
    length = now.written - now.first
    return Head(
        oldest=now.first % table.rows,
        length=length,
        reach=table.reach,
        horizon=horizon,
        parity=now.parity,
        serial=now.total - length,
        edits=now.edits,
        intact=not now.first,
        identity=now.identity,
    )


def stock_head(table: Table, size: int, cursor: int, written: int = 0) -> Head:
    """For a storage of ``size`` steps that fills row ``cursor`` next, after ``written`` rows."""
    length = min(-(-size // table.lanes), table.rows)
    oldest = cursor if length == table.rows else 0
    return Head(oldest, length, serial=written - length, intact=written <= length)

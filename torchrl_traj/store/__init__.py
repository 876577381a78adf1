"""The stored state and every change to it, for our buffer and for TorchRL's. Internal."""

from torchrl_traj.store._own import OwnStore
from torchrl_traj.store._packing import pack
from torchrl_traj.store._published import head_of
from torchrl_traj.store._saved import (
    check_settings,
    mismatch,
    restorable,
    saved_ring,
    saved_settings,
    saved_writer,
)
from torchrl_traj.store._stock import ScoreCarrier, store_of
from torchrl_traj.store._store import UNSCORED_POLICIES, NothingToDraw, Store, candidates
from torchrl_traj.store._transfer import concatenate, converted, take_over
from torchrl_traj.store._values import Settings
from torchrl_traj.store._view import View, at_home, is_buffer, owner_of, viewing
from torchrl_traj.store._write import Write, time_of_write, write_of

__all__ = [
    "NothingToDraw",
    "OwnStore",
    "ScoreCarrier",
    "Settings",
    "Store",
    "UNSCORED_POLICIES",
    "View",
    "Write",
    "at_home",
    "candidates",
    "check_settings",
    "concatenate",
    "converted",
    "head_of",
    "is_buffer",
    "mismatch",
    "owner_of",
    "pack",
    "restorable",
    "saved_ring",
    "saved_settings",
    "saved_writer",
    "store_of",
    "take_over",
    "time_of_write",
    "viewing",
    "write_of",
]

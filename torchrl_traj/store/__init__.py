"""The stored state and every change to it, for our buffer and for TorchRL's. Internal."""

from torchrl_traj.store._append import append
from torchrl_traj.store._columns import Columns, score_column
from torchrl_traj.store._dataset_flags import reconciled
from torchrl_traj.store._episodes import Conformer
from torchrl_traj.store._flat import unflattened
from torchrl_traj.store._forms import (
    Episodes,
    episode_write,
    flat_write,
    is_flat,
    naming_the_episode,
    renamed,
    segments_of,
    with_outcomes_next,
)
from torchrl_traj.store._head import head_of, stock_head
from torchrl_traj.store._own import FORKED_UNSHARED, OwnStore, make_ages
from torchrl_traj.store._packing import pack
from torchrl_traj.store._pool import loaded_pool
from torchrl_traj.store._priorities import Change
from torchrl_traj.store._seams import check_strays
from torchrl_traj.store._stock import ScoreCarrier, store_of
from torchrl_traj.store._store import (
    UNSCORED_POLICIES,
    NothingToDraw,
    Store,
    Unscored,
    blank,
    candidates,
    text_edit,
)
from torchrl_traj.store._strings import loaded_strings, saved_strings
from torchrl_traj.store._subset import SubsetStore
from torchrl_traj.store._transfer import append_ring, concatenate, take_over
from torchrl_traj.store._values import Counters, Layout, Settings
from torchrl_traj.store._view import View, call_with_buffer, is_buffer, owner_of, viewing
from torchrl_traj.store._write import Write, time_of_write, write_of

"""The plain PyTorch back end: the reference for the others, and the fallback on any device."""

from torchrl_traj.kernels.plain.ages import (
    age_updater,
    awaiting,
    cells_in_rows,
    comparer,
    counts_id_changes,
    forget_starts,
    make_ages,
    make_chain,
    renew_starts,
    waiting_after,
    with_bit,
)
from torchrl_traj.kernels.plain.draw import Candidates, all_candidates, drawer, slicer
from torchrl_traj.kernels.plain.held import Held, cells_of, coordinates
from torchrl_traj.kernels.plain.links import (
    Links,
    ended_any,
    endings,
    jumps,
    renumbered,
    stops,
    unlike,
)
from torchrl_traj.kernels.plain.priorities import TreeKernels
from torchrl_traj.kernels.plain.read import (
    ROLE_NOTED,
    Reader,
    discounted,
    indexable,
    rows_of,
    with_finite_padding,
)
from torchrl_traj.kernels.plain.scan import solve
from torchrl_traj.kernels.plain.write import Writer, fill_rows

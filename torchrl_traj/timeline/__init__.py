"""Time order over a ring of steps, and the plan that reads them. Internal."""

from torchrl_traj.timeline._continuity import jumps, observation_paths
from torchrl_traj.timeline._nstep import check_n_step
from torchrl_traj.timeline._plan import (
    ONE_STEP,
    Constant,
    Draw,
    Lookahead,
    Plan,
    Request,
    put_mask,
    replaced_by_draw,
    slice_entries,
)
from torchrl_traj.timeline._ring import Ring, ring_of, rollout_ring, runs_of
from torchrl_traj.timeline._streams import Future, Stream, per_tensor
from torchrl_traj.timeline._table import Table, mask_within_steps
from torchrl_traj.timeline._targets import Target, check_target

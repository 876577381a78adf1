"""Samplers that know where episodes end and where the write head is."""

from torchrl_traj.samplers._base import (
    RingSampler,
    check_batch_size,
    draw_from,
    explained,
    is_ours,
    require_steps,
)
from torchrl_traj.samplers._custom import Steps, TrajectorySampler
from torchrl_traj.samplers._epochs import (
    Selection,
    batch_count,
    select,
    shuffled,
    steps_among,
    surviving,
)
from torchrl_traj.samplers._pieces import cut, enough
from torchrl_traj.samplers._prioritized import (
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    has_own_priorities,
    is_prioritized,
)
from torchrl_traj.samplers._slices import TrajectorySliceSampler, checked_slicing
from torchrl_traj.samplers._steps import StepSampler
from torchrl_traj.samplers._topk import TopKAdvantageSampler, selected_by, top_steps
from torchrl_traj.samplers._updates import announce, restart, update_at, update_from_batch

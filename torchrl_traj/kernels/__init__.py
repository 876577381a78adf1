"""The inner loops, written once for each back end: Numba, Triton and plain PyTorch. Internal."""

from torchrl_traj.kernels._backends import (
    backend_setting,
    is_bare_memory,
    on_backend,
    runs_ahead,
)
from torchrl_traj.kernels._goals import SCALE_UNIT, WHOLE, Aim
from torchrl_traj.kernels._jobs import (
    KEPT_GOALS,
    NEW_GOALS,
    ONE_STEP,
    UNMASKED_STEPS,
    VALID_STEPS,
    Ager,
    Allocator,
    Copy,
    Draw,
    Drawer,
    Keeper,
    Lookahead,
    Odds,
    Outputs,
    Reader,
    Reading,
    Route,
    Share,
    Slicer,
    Take,
    Writer,
)
from torchrl_traj.kernels._later import Later, before_call, check_values, hard_flag, raise_faults
from torchrl_traj.kernels._priorities import (
    LEAST_PRIORITY,
    LoggedSlots,
    StepPriorities,
    SumTree,
    Times,
    TreeKernels,
    Update,
    Weighting,
)
from torchrl_traj.kernels._recurrence import (
    FLAGS,
    GAE,
    NAMES,
    RESULTS,
    RETRACE,
    RETURNS,
    UNWEIGHTED,
    VTRACE,
    Operand,
    Problem,
    Ratio,
    Solver,
    with_rank,
)
from torchrl_traj.kernels._ring import (
    CUT_AFTER,
    CUT_BEFORE,
    DONE,
    LEARNING,
    RESUMES,
    SAVED_MARKS,
    START,
    TERMINATED,
    Ages,
    Head,
    Pool,
    Rule,
    Slicing,
    integers,
)

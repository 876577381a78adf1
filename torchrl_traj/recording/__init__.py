"""Recording trajectories from a hand-written loop."""

from torchrl_traj.recording._recorder import (
    Recorder,
    check_step,
    end_episodes,
    held_steps,
    pending_steps,
    record_all,
)

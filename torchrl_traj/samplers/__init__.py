"""Samplers that know where episodes end and where the write head is."""

from torchrl_traj.samplers._slices import TrajectorySliceSampler
from torchrl_traj.samplers._steps import StepSampler
from torchrl_traj.samplers._topk import TopKAdvantageSampler

__all__ = ["StepSampler", "TopKAdvantageSampler", "TrajectorySliceSampler"]

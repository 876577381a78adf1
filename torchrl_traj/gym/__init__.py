"""Collects steps from vector environments that have Gymnasium's interface.

This subpackage needs the ``gym`` extra.
"""

from torchrl_traj.checks import missing_extra

try:
    import gymnasium
except ImportError as error:
    raise missing_extra("torchrl_traj.gym", "gymnasium", "gym") from error

from torchrl_traj.gym.collector import VectorCollector
from torchrl_traj.gym.evaluation import evaluate
from torchrl_traj.gym.wrapper import RecordTrajectories

__all__ = ["RecordTrajectories", "VectorCollector", "evaluate"]

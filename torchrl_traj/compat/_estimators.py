"""The private parts of TorchRL's value estimators that our subclasses build on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl.objectives.value import ValueEstimatorBase, advantages

UNUSED_ESTIMATOR_HOOKS = (
    "_next_value", "_sanitize_next_obs_nan", "_fill_missing_next_inputs", "_call_value_nets",
    "_call_value_net_shifted", "_shifted_last_valid", "_expand_to_match",
    "_prepare_shifted_tensordict", "_mask_shifted_output", "_prepare_signals",
    "_broadcast_optional", "_read_optional_mask", "_valid_mask", "_apply_valid_boundaries",
    "_zero_invalid_values", "_mask_invalid_output", "_normalize_advantage",
)  # fmt: skip


def estimator_forward(forward: Callable[..., TensorDictBase]) -> Callable[..., Any]:
    """Makes a ``forward`` heed ``skip_existing`` and ``differentiable``, and take bare tensors."""
    with_grad_mode = advantages._self_set_grad_enabled(dispatch(forward))
    return advantages._self_set_skip_existing(with_grad_mode)


def time_dim_for(estimator: ValueEstimatorBase, data: TensorDictBase, given: int | None) -> int:
    return estimator._get_time_dim(given, data)


def steps_at_once(estimator: ValueEstimatorBase, data: TensorDictBase) -> int | None:
    """The size of the chunks that ``value_chunk_size`` or ``num_chunks`` asks for, if one does."""
    if estimator.value_chunk_size is None and estimator.num_chunks is None:
        return None
    return estimator._split_value_net_input(data)[0].numel()


def standardized_by_group(
    estimator: ValueEstimatorBase, data: TensorDictBase, x: Tensor, mask: Tensor | None, eps: float
) -> Tensor:
    return advantages._standardize_by_group(x, estimator._group_ids(data), mask, eps=eps)

"""The private parts of TorchRL's value estimators that our subclasses build on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl.objectives.value import ValueEstimatorBase, advantages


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

"""``GAE``."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import value

from torchrl_traj import compat, functional
from torchrl_traj.advantages._call import Call, Parameters, refuse_unused_hooks
from torchrl_traj.kernels import with_rank

_LEAST_STD = 1e-4  # TorchRL's


class GAE(value.GAE):
    """TorchRL's ``GAE``, with its arguments, under our boundary rule and on our kernels.

    The critic makes one pass, or one along each segment if it is recurrent. Masked steps get 0, and
    ``average_gae`` leaves them out. ``shifted`` and ``vectorized`` change no result.
    docs/migration.md lists the differences.

    Example:
        >>> from torchrl.modules import ValueOperator
        >>> critic = ValueOperator(torch.nn.Linear(1, 1), in_keys=["observation"])
        >>> GAE(gamma=0.99, lmbda=0.95, value_network=critic)(rollout(2, 5))["advantage"].shape
        torch.Size([2, 5, 1])
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        refuse_unused_hooks(GAE, cls)

    @torch.compiler.disable
    @compat.estimator_forward
    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        params: Parameters = None,
        target_params: Parameters = None,
        time_dim: int | None = None,
    ) -> TensorDictBase:
        """Writes the advantage, the value target and the critic's values into ``tensordict``."""
        call = self._scored(tensordict, params, target_params, time_dim)
        operands = call.operands()
        if self.auto_reset_env:  # No final observation is known, so V stands in for V'.
            own, truncated = operands["value"], tensordict["next", "truncated"].bool()
            operands["next_value"] = own.where(
                with_rank(truncated, own.ndim), operands["next_value"]
            )
        advantage, value_target = self._estimate(operands)
        if self.average_gae:
            advantage = call.standardized(advantage, operands["mask"], _LEAST_STD)
        return call.finish(advantage, value_target)

    @torch.compiler.disable
    def value_estimate(
        self,
        tensordict: TensorDictBase,
        params: Parameters = None,
        target_params: Parameters = None,
        time_dim: int | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """The value target alone."""
        call = self._scored(tensordict, params, target_params, time_dim)
        return call.like_value(self._estimate(call.operands())[1])

    def _scored(
        self, data: TensorDictBase, params: Parameters, target: Parameters, time_dim: int | None
    ) -> Call:
        call = Call(self, data, time_dim)
        self._validate_recurrent_inputs(data, time_dim)
        call.score_critic(params, target)
        return call

    def _estimate(self, operands: dict[str, Any]) -> tuple[Tensor, Tensor]:
        return functional.gae(**operands, lmbda=self.lmbda.to(operands["reward"].device))

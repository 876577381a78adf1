"""``VTrace``."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torchrl.objectives import value

from torchrl_traj import compat, functional
from torchrl_traj.advantages._call import Call, Parameters, refuse_unused_hooks
from torchrl_traj.transforms import RhoTransform

_LEAST_STD = 1e-5  # TorchRL's


class VTrace(value.VTrace):
    """TorchRL's ``VTrace``, with its arguments, under our boundary rule and on our kernels.

    The ratio is that of the *stored* action, where TorchRL's draws a new one. Otherwise it differs
    from TorchRL's as :class:`GAE` does.

    Example:
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.modules import ProbabilisticActor, ValueOperator
        >>> actor = ProbabilisticActor(
        ...     TensorDictModule(torch.nn.Linear(1, 2), ["observation"], ["logits"]), ["logits"],
        ...     distribution_class=torch.distributions.Categorical, return_log_prob=True)
        >>> critic = ValueOperator(torch.nn.Linear(1, 1), in_keys=["observation"])
        >>> vtrace = VTrace(gamma=0.99, actor_network=actor, value_network=critic)
        >>> vtrace(actor(rollout(2, 5)))["advantage"].shape
        torch.Size([2, 5, 1])
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        refuse_unused_hooks(VTrace, cls)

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
        call = Call(self, tensordict, time_dim)
        call.score_critic(params, target_params)
        scored, actor = call.work.copy(), self.actor_network
        compat.set_entries(scored, call.scores(actor, None, actor=actor).items())
        rho = RhoTransform(keys=call.keys, differentiable=True)(scored)["rho"]
        operands = call.operands()
        advantage, value_target = functional.vtrace(
            **operands, rho=rho, rho_max=self.rho_thresh, c_max=self.c_thresh
        )
        if self.average_adv:
            advantage = call.standardized(advantage, operands["mask"], _LEAST_STD)
        return call.finish(advantage, value_target)

    @property
    def in_keys(self) -> list[object]:
        """TorchRL's, and the stored action."""
        return [*super().in_keys, *getattr(self.actor_network, "dist_sample_keys", ())]

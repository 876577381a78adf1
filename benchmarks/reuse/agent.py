"""The study's actor, critic and PPO update.

Each network is one flat vector, so that the loss, its gradient and Adam compile into one graph.
tests/test_study.py checks that a step equals one of ClipPPOLoss and torch's Adam.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torchrl.modules import ProbabilisticActor

WIDTH, LOG_STD, MAX_GRADIENT, BETAS = 64, -0.5, 0.5, (0.9, 0.999)


class Minibatch(NamedTuple):
    """The scalars are [N]. `log_prob` is that of the policy around which the ratio is clipped."""

    observation: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
    rho: Tensor
    weight: Tensor


def initial_weights(inputs: int, outputs: int, gain: float) -> Tensor:
    parts = []
    for shape, scale in (
        ((inputs, WIDTH), 2**0.5),
        ((WIDTH, WIDTH), 2**0.5),
        ((WIDTH, outputs), gain),
    ):
        parts += [nn.init.orthogonal_(torch.empty(shape), scale).flatten(), torch.zeros(shape[1])]
    return torch.cat([*parts, torch.full((outputs,), LOG_STD)])


def network(weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs of two tanh layers, and a log standard deviation that only Gaussians use."""
    inputs = x.shape[-1]
    sizes = [inputs * WIDTH, WIDTH, WIDTH * WIDTH, WIDTH]
    outputs = (len(weights) - sum(sizes)) // (WIDTH + 2)
    w1, b1, w2, b2, w3, b3, log_std = weights.split([*sizes, WIDTH * outputs, outputs, outputs])
    x = torch.addmm(b1, x, w1.view(inputs, WIDTH)).tanh()
    x = torch.addmm(b2, x, w2.view(WIDTH, WIDTH)).tanh()
    return torch.addmm(b3, x, w3.view(WIDTH, outputs)), log_std


def log_prob(output: Tensor, log_std: Tensor, action: Tensor) -> Tensor:
    if not action.is_floating_point():
        return output.log_softmax(-1).gather(-1, action[:, None])[:, 0]
    z = (action - output) / log_std.exp()
    return (-0.5 * z * z - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


def ppo_loss(weights: list[Tensor], batch: Minibatch, clip: Tensor) -> Tensor:
    weight = batch.weight / batch.weight.mean()
    advantage = batch.advantage - (weight * batch.advantage).mean()
    std = ((weight * advantage.square()).sum() / (len(weight) - 1)).sqrt()
    advantage = advantage / (std + 1e-8) * batch.rho
    ratio = (log_prob(*network(weights[0], batch.observation), batch.action) - batch.log_prob).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    error = network(weights[1], batch.observation)[0][:, 0] - batch.value_target
    return (weight * (error.square() - gain)).mean()


@torch.compile(dynamic=False, fullgraph=True)
def update(
    weights: list[Tensor], moments: list[Tensor], batch: Minibatch, count: Tensor, knobs: Tensor
) -> None:
    """One step of Adam for both networks. `knobs` holds their step sizes, then the clip range."""
    count += 1
    gradients = torch.func.grad(ppo_loss)(weights, batch, knobs[2])
    for i, gradient in enumerate(gradients):
        gradient = gradient * (MAX_GRADIENT / gradient.norm()).clamp(max=1)
        mean = moments[2 * i].lerp_(gradient, 1 - BETAS[0]) / (1 - BETAS[0] ** count)
        square = moments[2 * i + 1].lerp_(gradient.square(), 1 - BETAS[1]) / (1 - BETAS[1] ** count)
        weights[i] -= knobs[i] * mean / (square.sqrt() + 1e-8)


def gaussian(output: Tensor, log_std: Tensor) -> Distribution:
    return Independent(Normal(output, log_std.exp(), validate_args=False), 1)


def categorical(output: Tensor, log_std: Tensor) -> Distribution:
    return Categorical(logits=output, validate_args=False)


class Agent:
    """Takes raw observations, so that old steps are scored under the present normalization."""

    def __init__(self, inputs: int, outputs: int, discrete: bool) -> None:
        self.discrete = discrete
        self.weights = [initial_weights(inputs, outputs, 0.01), initial_weights(inputs, 1, 1.0)]
        self.moments = [torch.zeros_like(w) for w in self.weights for _ in BETAS]
        self.count = torch.zeros(())
        self.seen, self.sums = 0, torch.zeros(2, inputs, dtype=torch.float64)
        self.mean, self.std = torch.zeros(inputs), torch.ones(inputs)

        names = ["output", "log_std"]
        self.actor = ProbabilisticActor(
            TensorDictModule(self.policy, ["observation"], names),
            in_keys=names,
            distribution_class=categorical if discrete else gaussian,
        )
        self.critic = TensorDictModule(self.value, ["observation"], ["state_value"])

    def observe(self, observations: Tensor) -> None:
        """Adds [N, inputs] to the running mean and standard deviation."""
        x = observations.double()
        self.seen += len(x)
        self.sums += torch.stack([x.sum(0), x.square().sum(0)])
        mean, square = self.sums / self.seen
        self.mean, self.std = mean.float(), (square - mean**2).clamp(min=1e-8).sqrt().float()

    def normalize(self, observation: Tensor) -> Tensor:
        return ((observation - self.mean) / self.std).clamp(-10, 10)

    def policy(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        output, log_std = network(self.weights[0], self.normalize(observation))
        return output, log_std.expand_as(output)

    def value(self, observation: Tensor) -> Tensor:
        return network(self.weights[1], self.normalize(observation))[0]

    def act(self, observation: Tensor) -> Tensor:
        output, log_std = self.policy(observation)
        if self.discrete:
            return output.softmax(-1).multinomial(1)[:, 0]
        return torch.normal(output, log_std.exp())

    def log_prob(self, observation: Tensor, action: Tensor) -> Tensor:
        return log_prob(*self.policy(observation), action)

    def learn(self, batch: Minibatch, knobs: Tensor) -> None:
        batch = batch._replace(observation=self.normalize(batch.observation))
        update(self.weights, self.moments, batch, self.count, knobs)

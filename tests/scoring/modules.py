"""Small recurrent actors and critics, and the reference: each run over one segment alone."""

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import (
    GRUModule,
    LSTMModule,
    ProbabilisticActor,
    TransformerModule,
    set_recurrent_mode,
)

from tests import reference

WIDTH = 4


def memory(kind, name="state"):
    keys = [f"{name}_h", f"{name}_c"][: 1 + ("lstm" in kind)]
    if kind == "transformer":
        options = {"num_heads": 2, "max_seq_len": 64, "in_key": "embedded", "out_key": "features"}
        return TransformerModule(WIDTH, WIDTH, **options)
    return (LSTMModule if "lstm" in kind else GRUModule)(
        WIDTH,
        WIDTH,
        num_layers=1 + ("deep" in kind),
        in_keys=["embedded", *keys],
        out_keys=["features", *[("next", key) for key in keys]],
    )


class Hidden(nn.Module):
    """A user's own module around a recurrent one."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.in_keys, self.out_keys = inner, inner.in_keys, inner.out_keys

    def forward(self, data):
        return self.inner(data)


def trunk(kind, name="state"):
    encoder = nn.Sequential(nn.Linear(1, WIDTH), nn.Tanh())
    encoder[0].weight.data /= 20
    parts = TensorDictSequential(
        TensorDictModule(encoder, ["observation"], ["embedded"]), memory(kind, name)
    )
    return TensorDictSequential(Hidden(parts)) if "hidden" in kind else parts


def critic_on(body):
    return TensorDictSequential(
        body, TensorDictModule(nn.Linear(WIDTH, 1), ["features"], ["state_value"])
    )


def actor_on(body):
    head = TensorDictModule(nn.Linear(WIDTH, 2), ["features"], ["logits"])
    return ProbabilisticActor(
        TensorDictSequential(body, head),
        ["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


def with_states(data, kind, fill=torch.randn):
    for key in ["state_h", "state_c"][: 1 + ("lstm" in kind)]:
        shape = (*data.shape, 1 + ("deep" in kind), WIDTH)
        data[key], data["next", key] = fill(shape), fill(shape)
    return data


def segments(lanes):
    for number, lane in enumerate(lanes):
        for t, step in enumerate(lane):
            if step.mask and not reference.linked(lane, t):
                yield number, slice(reference.first_of_segment(lane, t), t + 1)


@torch.no_grad()
def alone(module, segment, continued=False):
    """The module's outputs over one segment, and perhaps its last next observation."""
    row = segment.exclude("next")
    if continued:
        row = torch.cat(
            [row, row[-1:].clone().set("observation", segment["next", "observation"][-1:])]
        )
    row["is_init"] = (torch.arange(len(row), device=row.device) == 0).unsqueeze(1)
    with set_recurrent_mode(True):
        return module(row.unsqueeze(0))[0]

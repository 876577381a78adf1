"""Keeps the table in docs/losses.md true: each loss on our batches, beside a hand-built one."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.data import Bounded, OneHot
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, ValueOperator

from tests.world import MASK, seeded
from torchrl_traj import NStep, TrajectoryBuffer, TrajectorySliceSampler

GAMMA, BOX = 0.5, Bounded(-1, 1, (2,))
pytestmark = pytest.mark.filterwarnings("ignore")


def net(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[4])


def gaussian():
    body = nn.Sequential(net(3, 4), NormalParamExtractor())
    module = TensorDictModule(body, ["observation"], ["loc", "scale"])
    options = {"distribution_class": modules.TanhNormal, "return_log_prob": True}
    return ProbabilisticActor(module, ["loc", "scale"], spec=BOX, **options)


def categorical():
    module = TensorDictModule(net(3, 2), ["observation"], ["logits"])
    return ProbabilisticActor(module, ["logits"], distribution_class=modules.OneHotCategorical)


def deterministic():
    return modules.Actor(net(3, 2), spec=BOX)


def q(outputs=1):
    return ValueOperator(net(5, outputs), ["observation", "action"])


def v(outputs=1, name="state_value"):
    return ValueOperator(net(3, outputs), ["observation"], [name])


def greedy():
    return QValueActor(net(3, 2), spec=OneHot(2))


def distributional(gamma):
    body = nn.Sequential(net(3, 10), nn.Unflatten(-1, (5, 2)))
    actor = modules.DistributionalQValueActor(body, torch.linspace(-3, 3, 5), spec=OneHot(2))
    return objectives.DistributionalDQNLoss(actor, gamma=gamma)


def qmix():
    keys = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    local = TensorDictSequential(
        TensorDictModule(net(3, 2), [("agents", "observation")], [keys[1]]),
        modules.QValueModule("one_hot", keys[1], out_keys=keys),
    )
    mixer = TensorDictModule(modules.VDNMixer(2, "cpu"), [keys[2]], ["chosen_action_value"])
    return objectives.QMixerLoss(local, mixer, action_space="one_hot")


def fql():
    policies = modules.FlowMatchingPolicy(net(6, 2), 2), modules.OneStepPolicy(net(5, 2), 2)
    return objectives.FQLLoss(*policies, q())


DISCRETE = {
    "DQNLoss": lambda kind: kind(greedy(), action_space="one_hot"),
    "DistributionalDQNLoss": None,
    "DiscreteCQLLoss": lambda kind: kind(greedy(), action_space="one_hot"),
    "DiscreteIQLLoss": lambda kind: kind(
        categorical(), v(2, "state_action_value"), v(), action_space="one_hot"
    ),
    "DiscreteSACLoss": lambda kind: kind(
        categorical(), v(2, "action_value"), action_space="one_hot", num_actions=2
    ),
    "QMixerLoss": lambda kind: qmix(),
}
ON_POLICY = "A2CLoss ClipPPOLoss IPPOLoss KLPENPPOLoss MAPPOLoss PPOLoss ReinforceLoss"
MAKERS = {
    **DISCRETE,
    **dict.fromkeys(ON_POLICY.split(), lambda kind: kind(gaussian(), v())),
    **dict.fromkeys(
        ["CQLLoss", "CrossQLoss", "REDQLoss", "SACLoss"], lambda kind: kind(gaussian(), q())
    ),
    **dict.fromkeys(
        ["TD3Loss", "TD3BCLoss"], lambda kind: kind(deterministic(), q(), action_spec=BOX)
    ),
    "ClipPPOLoss(normalize_advantage=True)": lambda kind: kind(
        gaussian(), v(), normalize_advantage=True
    ),
    "DDPGLoss": lambda kind: kind(deterministic(), q()),
    "FQLLoss": lambda kind: fql(),
    "IQLLoss": lambda kind: kind(gaussian(), q(), v()),
    "TQCLoss": lambda kind: kind(gaussian(), q(5)),
}


class WithoutChance(torch.overrides.TorchFunctionMode):
    """Makes each random number the same, so that a step's noise does not depend on its place."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        random = re.match(
            "randn|rand$|rand_like|normal_?$|uniform_", getattr(function, "__name__", "")
        )
        return result.detach().fill_(0.3) if random else result


def terms(name, batch, gamma=GAMMA, copy=TensorDict.clone):
    torch.manual_seed(0)
    if name == "DistributionalDQNLoss":
        loss = distributional(gamma)
    else:
        loss = MAKERS[name](getattr(objectives, name.partition("(")[0]))
        if "advantage" not in batch:
            loss.make_value_estimator(gamma=gamma)
    with WithoutChance():
        found = loss(copy(batch))
    return torch.stack(
        [found[key].mean() for key in sorted(found.keys()) if key.startswith("loss")]
    )


def filled(name, **options):
    random, done = partial(torch.randn, 2, 40), torch.rand(2, 40, 1) < 0.2
    action = (
        nn.functional.one_hot(torch.randint(2, (2, 40))) if name in DISCRETE else random(2).tanh()
    )
    after = {
        "observation": random(3),
        "reward": random(1),
        "done": done,
        "terminated": done & (random(1) > 0),
    }
    data = TensorDict(observation=random(3), action=action, next=after, batch_size=[2, 40])
    if name.partition("(")[0] in ON_POLICY.split():
        agents = (2,) * (name in ("IPPOLoss", "MAPPOLoss"))
        for key, shape in [("observation", [3]), ("action", [2]), ("action_log_prob", [])]:
            data[key] = random(*agents, *shape).tanh()
        data["loc"], data["scale"] = random(*agents, 2), random(*agents, 2).exp()
        data["advantage"], data["value_target"] = random(*agents, 1), random(*agents, 1)
    if name == "QMixerLoss":
        for part in (data, data["next"]):
            part["agents"] = TensorDict(observation=random(2, 3), batch_size=[2, 40, 2])
        data["agents", "action"] = torch.stack([action, action.roll(1, 1)], 2)
    buffer = TrajectoryBuffer(80, generator=seeded(), **options)
    buffer.extend(data)
    return buffer


def draw(name, **options):
    return filled(name, **options).sample(48)


def on_n_step(name):
    if name.partition("(")[0] in ON_POLICY.split():
        return "one-step only"
    batch = draw(name, n_step=NStep(3, GAMMA))
    batch = batch[batch["steps_to_next_obs"].view(-1) == 3]
    found, by_hand = terms(name, batch), batch.exclude("steps_to_next_obs", "collector")
    right, wrong = [terms(name, by_hand, gamma) for gamma in (GAMMA**3, GAMMA)]
    assert not torch.allclose(right, wrong)
    assert torch.allclose(found, right) or torch.allclose(found, wrong)
    return "right" if torch.allclose(found, right) else "**γ, not γᵏ**"


def on_padded_slices(name):
    slices = draw(name, sampler=TrajectorySliceSampler(4, burn_in=1, pad=True))
    by_hand = terms(name, slices[slices[MASK]].exclude("collector"))
    try:
        found = terms(name, slices)
    except (RuntimeError, AttributeError):
        return "**raises**"
    return "right" if torch.allclose(found, by_hand, atol=1e-5) else "**counts padding**"


def documented():
    text = (Path(__file__).parents[1] / "docs/losses.md").read_text()
    rows = re.findall(r"^\| (`.*`) \| (.*) \| (.*) \|$", text, re.MULTILINE)
    return {name: verdicts for names, *verdicts in rows for name in re.findall("`(.*?)`", names)}


@pytest.mark.parametrize("name", MAKERS)
def test_the_manuals_table(name):
    assert [on_n_step(name), on_padded_slices(name)] == documented().get(name)


@pytest.mark.parametrize("name", MAKERS)
def test_a_shallow_copy_keeps_a_fixed_batch_fit_for_the_next_draw(name):
    buffers = []
    for _ in range(2):
        torch.manual_seed(0)
        buffers.append(filled(name))
    buffer, twin = buffers
    out = None
    for _ in range(3):
        out = buffer.sample(48, out=out)
        assert torch.equal(terms(name, out, copy=TensorDict.copy), terms(name, twin.sample(48)))


def test_the_manual_accounts_for_every_loss():
    text = (Path(__file__).parents[1] / "docs/losses.md").read_text()
    assert documented().keys() == MAKERS.keys()
    losses = [name for name in dir(objectives) if name.endswith("Loss")]
    assert [name for name in losses if f"`{name}`" not in text and "Dreamer" not in name] == []

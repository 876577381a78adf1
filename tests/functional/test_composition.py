"""The estimators under ``compile``, ``grad``, ``jvp`` and ``vmap``, beside a loop by hand."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

from tests import reference
from tests.world import World, assert_near
from torchrl_traj import GAETransform
from torchrl_traj import functional as F

# A time limit, a termination, padding, and an unfinished tail.
DONE = [False, True, False, True, False, False, False]
TERMINATED = [False, False, False, True, False, False, False]
MASK = [True, True, True, True, False, True, True]
SKIP = [False, False, True, False, False]
STEPS = len(DONE)

ARGUMENTS = {
    "rho": ["log_prob", "behavior_log_prob", "max_log_ratio"],
    "returns": ["reward", "next_value", "gamma"],
    "weighted_returns": ["reward", "value", "next_value", "rho", "gamma"],
    "gae": ["reward", "value", "next_value", "gamma", "lmbda"],
    "gae_with_skip": ["reward", "value", "next_value", "gamma", "lmbda"],
    "vtrace": ["reward", "value", "next_value", "rho", "gamma", "lmbda", "rho_max", "c_max"],
    "unweighted_vtrace": ["reward", "value", "next_value", "rho", "gamma", "lmbda", "c_max"],
    "retrace": ["reward", "value", "next_value", "rho", "gamma", "lmbda"],
}
NUMBERS = {"gamma": 0.9, "lmbda": 0.8, "rho_max": 1.2, "c_max": 0.9, "max_log_ratio": 0.5}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def inputs():
    names = ["reward", "value", "next_value", "log_prob", "behavior_log_prob"]
    x = {name: torch.randn(STEPS, dtype=torch.float64) for name in names}
    return x | {"rho": torch.tensor([0.5, 1.5, 1.1, 0.7, 2.0, 0.8, 1.3]).double()} | NUMBERS


def ours(kind, x):
    if kind == "rho":
        return [F.rho(x["log_prob"], x["behavior_log_prob"], max_log_ratio=x["max_log_ratio"])]
    numbers = [x["reward"], x["value"], x["next_value"]]
    options = {"gamma": x["gamma"], "time_dim": 0}
    if kind == "gae_with_skip":
        skip = torch.tensor(SKIP)
        numbers, never = [column[: len(SKIP)] for column in numbers], torch.zeros_like(skip)
        results = F.gae(*numbers, never, never, lmbda=x["lmbda"], skip=skip, **options)
        return [torch.cat([result[:2], result[3:]]) for result in results]
    numbers += torch.tensor(DONE), torch.tensor(TERMINATED)
    options["mask"] = torch.tensor(MASK)
    if kind.endswith("returns"):
        return [F.returns(*numbers, rho=None if kind == "returns" else x["rho"], **options)]
    options["lmbda"] = x["lmbda"]
    if kind == "gae":
        return F.gae(*numbers, **options)
    if kind == "retrace":
        return [F.retrace(*numbers, rho=x["rho"], **options)]
    options |= {"rho_max": x["rho_max"], "c_max": x["c_max"], "weighted": kind == "vtrace"}
    return F.vtrace(*numbers, rho=x["rho"], **options)


def by_hand(kind, x):
    """The loop of ``tests/reference.py``, over tensors of one number each."""
    x = {name: torch.as_tensor(value, dtype=torch.float64) for name, value in x.items()}
    if kind == "rho":
        limit = x["max_log_ratio"]
        return [(x["log_prob"] - x["behavior_log_prob"]).minimum(limit).maximum(-limit).exp()]
    reward, value, next_value, rho = [list(x[k]) for k in ("reward", "value", "next_value", "rho")]
    flags = DONE, TERMINATED, rho, MASK
    if kind == "gae_with_skip":
        next_value[1] = value[3]
        reward, value, next_value = [y[:2] + y[3:5] for y in (reward, value, next_value)]
        kind, flags = "gae", ([False] * 4, [False] * 4, rho, [True] * 4)
    factors = [x["gamma"]] * STEPS, [x["lmbda"]] * STEPS, x["rho_max"], x["c_max"]
    results = reference.estimate(kind, reward, value, next_value, *flags, *factors, least=least)
    return [torch.stack([torch.zeros(()).double() + y for y in result]) for result in results]


def least(rho, cap):
    return rho.minimum(torch.as_tensor(cap))


def as_a_loss(estimate, x, name):
    """A function of one argument, whose second derivative is not 0."""

    def loss(argument):
        results = torch.cat(list(estimate(x | {name: argument})))
        return (results.sin() * torch.arange(1, len(results) + 1)).sum()

    return loss


def under(transform, f, is_outermost=True):
    """Each takes and gives a function of one tensor, so that they nest in any order."""
    if transform == "compile":
        return torch.compile(f, backend="aot_eager", fullgraph=is_outermost)
    if transform == "grad":
        return lambda x: torch.func.grad(lambda y: f(y).sum())(x)
    if transform == "jvp":
        return lambda x: torch.func.jvp(f, (x,), (x.cos(),))[1]
    return lambda x: torch.func.vmap(f)(torch.stack([x, 0.97 * x, 0.94 * x]))


def nested(transforms, f):
    for depth, transform in reversed(list(enumerate(transforms))):
        f = under(transform, f, is_outermost=not depth)
    return f


TRANSFORMS = ["compile", "grad", "jvp", "vmap"]
NESTINGS = [("grad",), ("jvp",), ("vmap",), *itertools.product(TRANSFORMS, repeat=2)]


def cases():
    """Compiling takes a second for each argument, so two variants of estimators are spared it."""
    for transforms, kind in itertools.product(NESTINGS, ARGUMENTS):
        name = f"{'-'.join(transforms)}-{kind}"
        if "compile" not in transforms:
            yield pytest.param(transforms, kind, id=name)
        elif kind not in ("returns", "unweighted_vtrace"):
            yield pytest.param(transforms, kind, id=name, marks=pytest.mark.slow)
    yield pytest.param(("compile", "vmap", "grad"), "returns", marks=pytest.mark.slow)


@pytest.mark.parametrize(("transforms", "kind"), list(cases()))
def test_each_nesting_gives_what_a_loop_does_by_each_argument(transforms, kind):
    x, names = inputs(), ARGUMENTS[kind]
    arguments = [torch.as_tensor(x[name], dtype=torch.float64) for name in names]
    eager = [transform for transform in transforms if transform != "compile"]
    for name, argument in zip(names, arguments):
        torch.compiler.reset()
        expected = nested(eager, as_a_loss(partial(by_hand, kind), x, name))(argument)
        assert expected.abs().max() > 1e-6, name
        found = nested(transforms, as_a_loss(partial(ours, kind), x, name))(argument)
        assert_near(found, expected, 1e-6)


def total(value=None, gamma=0.5):
    own, no = torch.tensor([1.0, 2, 3]), torch.zeros(3, dtype=torch.bool)
    value = own if value is None else value
    return F.gae(torch.ones(3), value, value, no, no, gamma=gamma, lmbda=0.5, time_dim=0)[0].sum()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_gradient_is_one_graph(backend):
    gradient = torch.compile(torch.func.grad(total), fullgraph=True, backend=backend)
    assert gradient(torch.tensor([1.0, 2, 3])).tolist() == [-0.5, -0.625, -0.65625]


def test_a_derivative_by_a_discount_of_no_shape(backend_device):
    gamma, one = torch.tensor(0.5), torch.tensor(1.0)
    assert torch.func.jvp(lambda x: total(gamma=x), (gamma,), (one,))[1] == 7.0625
    with forward_ad.dual_level():
        result = total(gamma=forward_ad.make_dual(gamma, one))
        assert forward_ad.unpack_dual(result).tangent == 7.0625


def test_a_compiled_vmap_over_discounts_is_one_graph():
    each, gammas = torch.func.vmap(lambda x: total(gamma=x)), [0.9, 0.95, 0.99]
    for f in (each, torch.compile(each, fullgraph=True, backend="aot_eager")):
        assert_near(f(torch.tensor(gammas)), [total(gamma=gamma) for gamma in gammas])


def test_vmap_over_flags_of_any_dtype():
    flags, x = torch.tensor([[0.0, 1, 0], [1, 0, 0]]), torch.ones(3)

    def returns(done):
        return F.returns(x, None, None, done, done, gamma=1.0, time_dim=0, mask=x)

    assert torch.func.vmap(returns)(flags).tolist() == [[2, 1, 1], [1, 2, 1]]


@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap"])
@pytest.mark.parametrize(("name", "value"), [("gamma", 1.5), ("lmbda", -0.1), ("c_max", -1.0)])
def test_a_number_out_of_range_is_refused_under_a_transform(transform, name, value, backend_device):
    f = under(transform, as_a_loss(partial(ours, "vtrace"), inputs(), name))
    with pytest.raises(ValueError, match=f"{name} must"):
        f(torch.tensor(value))


def annealed():
    names = {"rho": "max_log_ratio", "returns": "gamma", "gae": "lmbda", "vtrace": "rho_max"}
    for kind, name in [*names.items(), ("gae_with_skip", "gamma")]:
        yield pytest.param(
            kind, name, "aot_eager", marks=[] if kind == "returns" else pytest.mark.slow
        )
    yield pytest.param("gae", "gamma", "inductor", marks=pytest.mark.slow)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(("kind", "name", "backend"), list(annealed()))
def test_an_annealed_number_compiles_twice_at_most(kind, name, backend, requires_grad):
    x, counter = inputs(), CompileCounterWithBackend(backend)
    x["reward"].requires_grad_(requires_grad)
    compiled = torch.compile(lambda y: ours(kind, x | {name: y}), fullgraph=True, backend=counter)
    for number in torch.linspace(0.9, 0.99, 12).tolist():
        assert_near(compiled(number)[0], by_hand(kind, x | {name: number})[0].detach(), 1e-9)
    assert counter.frame_count <= 2


def test_numpy_numbers_may_be_annealed():
    x, counter = inputs(), CompileCounterWithBackend("aot_eager")

    def targets(number):
        return ours("vtrace", x | {"gamma": number, "c_max": number})[1]

    compiled = torch.compile(targets, fullgraph=True, backend=counter)
    for number in np.linspace(0.9, 0.99, 12):
        assert_near(compiled(number), targets(number), 1e-9)
    assert counter.frame_count <= 2


def test_the_discount_of_a_compiled_transform_may_be_annealed():
    data, transform = World(2).rollout(5), GAETransform(0.9, 0.8)
    data["state_value"] = data["next", "state_value"] = data["observation"]
    compiled = torch.compile(transform, fullgraph=True, backend="aot_eager")
    for transform.gamma in torch.linspace(0.9, 0.99, 12).tolist():
        assert_near(compiled(data.clone())["advantage"], transform(data.clone())["advantage"])

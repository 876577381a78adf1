import itertools
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import reference
from tests.conftest import HAS_GPU
from tests.world import assert_near
from torchrl_traj import functional as F

KINDS = ["returns", "weighted_returns", "gae", "vtrace", "unweighted_vtrace", "retrace"]


def make_inputs(shape, device, seed=0, ending=0.15, masked=True, per_step=False, poison=False):
    rng = torch.Generator().manual_seed(seed)

    def uniform():
        return torch.rand(shape, generator=rng)

    x = {name: uniform() * 4 - 2 for name in ("r", "v", "nv")}
    x |= {"done": uniform() < ending, "terminated": uniform() < ending / 2, "rho": uniform() + 0.4}
    x["mask"] = uniform() > ending / 2 if masked else None
    x |= {"gamma": uniform(), "lmbda": uniform()} if per_step else {"gamma": 0.999, "lmbda": 0.99}
    if poison:
        x["nv"][x["terminated"]] = x["r"][uniform() < 0.03] = float("nan")
        for name in ("r", "v", "nv", "rho") if masked else ():
            x[name][~x["mask"]] = float("nan")
    return {name: t.to(device) if torch.is_tensor(t) else t for name, t in x.items()}


def run(kind, x, time_dim):
    args = x["r"], x["v"], x["nv"], x["done"], x["terminated"]
    common = {"gamma": x["gamma"], "time_dim": time_dim, "mask": x["mask"]}
    if kind.endswith("returns"):
        return (F.returns(*args, rho=None if kind == "returns" else x["rho"], **common),)
    common["lmbda"] = x["lmbda"]
    if kind == "gae":
        return F.gae(*args, **common)
    if kind.endswith("vtrace"):
        caps = {"rho_max": 1.2, "c_max": 0.9}
        return F.vtrace(*args, rho=x["rho"], weighted=kind == "vtrace", **caps, **common)
    return (F.retrace(*args, rho=x["rho"], **common),)


def check(kind, x, time_dim, tolerance=1e-4):
    shape = x["r"].shape

    def lanes(value):
        value = torch.as_tensor(True if value is None else value, dtype=torch.float64)
        return value.cpu().expand(shape).movedim(time_dim, -1).reshape(-1, shape[time_dim])

    order = ("r", "v", "nv", "done", "terminated", "rho", "mask", "gamma", "lmbda")
    columns = zip(*[lanes(x[name]).tolist() for name in order])
    expected = zip(*[reference.estimate(kind, *lane, 1.2, 0.9) for lane in columns])
    for result, wanted in itertools.zip_longest(run(kind, x, time_dim), expected):
        assert result.shape == shape
        assert_near(lanes(result), torch.tensor(wanted, dtype=torch.float64), tolerance)


@pytest.mark.slow_without_gpu
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(st.data())
def test_any_rank_and_strides(kind, backend_device, data):
    shape = data.draw(st.lists(st.integers(1, 4), max_size=3))
    time_dim = data.draw(st.integers(0, len(shape)))
    shape.insert(time_dim, data.draw(st.sampled_from([1, 2, 7, 8, 17, 33])))
    masked, per_step, poison, scramble = [data.draw(st.booleans()) for _ in range(4)]
    x = make_inputs(
        shape, backend_device, data.draw(st.integers(0, 99)), 0.15, masked, per_step, poison
    )
    for name, tensor in x.items():
        if scramble and torch.is_tensor(tensor):
            order = data.draw(st.permutations(range(len(shape))))
            back = [order.index(axis) for axis in range(len(shape))]
            x[name] = tensor.permute(order).contiguous().permute(back)
    before = {name: t.clone() for name, t in x.items() if torch.is_tensor(t)}
    check(kind, x, time_dim)
    for name, tensor in before.items():
        assert_near(x[name], tensor, 0)


@pytest.mark.parametrize("kind", ["weighted_returns", "gae", "vtrace"])
@pytest.mark.parametrize(
    ("shape", "time_dim"),
    [((1, 4200), 1), ((270, 9), 0), ((2, 1100), 1), ((150, 5), 1), ((17, 4100), 0)],
)
def test_across_blocks_and_chunks(kind, shape, time_dim, backend_device):
    if shape == (17, 4100) and os.environ["TORCHRL_TRAJ_BACKEND"] == "triton" and not HAS_GPU:
        shape = (17, 40)  # The interpreter would take a minute.
    check(kind, make_inputs(shape, backend_device, ending=0.001), time_dim, 2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_float64_is_exact(kind, backend_device):
    x = make_inputs((2, 19), backend_device)
    x["v"], x["r"] = x["v"].double(), x["r"].double()
    assert run(kind, x, 1)[0].dtype == torch.float64
    check(kind, x, 1, 1e-12)


@pytest.mark.parametrize("number", [torch.float16, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("flag", [torch.uint8, torch.int64, torch.float32])
def test_other_dtypes_give_float32(number, flag, backend_device):
    x = make_inputs((2, 19), backend_device)
    x |= {name: x[name].to(number) for name in ("r", "v", "nv")}
    x |= {name: x[name].to(flag) * 2 for name in ("done", "terminated", "mask")}
    assert run("gae", x, 1)[0].dtype == torch.float32
    check("gae", x, 1)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_no_steps(shape, backend_device):
    assert run("vtrace", make_inputs(shape, backend_device), 1)[0].shape == shape


@pytest.mark.parametrize(
    ("shape", "time_dim"), [((37, 16001), 1), ((601, 1001), 0), ((3, 999, 200), 1)]
)
def test_threads_change_no_bit(shape, time_dim, monkeypatch):
    monkeypatch.setattr("torchrl_traj.kernels.cpu.scan._STEPS_PER_THREAD", 1000)
    x = make_inputs(shape, "cpu")
    alone = run("gae", x, time_dim)
    torch.set_num_threads(2)
    try:
        together = run("gae", x, time_dim)
    finally:
        torch.set_num_threads(1)
    assert all(map(torch.equal, alone, together))


@pytest.mark.parametrize("kind", KINDS)
def test_gradients(kind, real_device):
    x = make_inputs((2, 7), real_device, per_step=True)
    names = ("r", "v", "nv", "rho", "gamma", "lmbda")
    inputs = [x[name].double().requires_grad_() for name in names]
    assert torch.autograd.gradcheck(lambda *t: run(kind, x | dict(zip(names, t)), 1), inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_in_padding_or_at_a_terminal_stays_out_of_gradients(kind):
    x = make_inputs((4, 12), "cpu")
    x["nv"][x["terminated"]] = x["v"][~x["mask"]] = x["rho"][~x["mask"]] = float("nan")
    inputs = [x[name].requires_grad_() for name in ("r", "v", "nv", "rho")]
    gradients = torch.autograd.grad(sum(run(kind, x, 1)).sum(), inputs, allow_unused=True)
    assert all(g.isfinite().all() for g in gradients if g is not None)


def test_memory_is_linear_even_with_gradients():
    x = make_inputs((64, 2048), "cpu", ending=0.1)
    x["done"][0] = x["terminated"][0] = False
    x["v"].requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        run("gae", x, 1)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 2**20 < allocated < 32 * 2**20

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.conftest import ON_GPU
from tests.functional.test_against_loops import KINDS, check, make_inputs, run
from tests.world import assert_near
from torchrl_traj import functional as F
from torchrl_traj.kernels import backends, solve


@pytest.mark.parametrize(
    ("change", "time_dim", "error", "message"),
    [
        ({"gamma": 1.5}, 1, ValueError, r"gamma must lie in \[0, 1\]"),
        ({"gamma": float("nan")}, 1, ValueError, "gamma"),
        ({"lmbda": torch.full((2, 5), -0.1)}, 1, ValueError, "lmbda"),
        ({"v": torch.zeros(2, 6)}, 1, ValueError, r"value does not broadcast.*\[2, 6\]"),
        ({"v": torch.zeros(2, 5, 1)}, -1, ValueError, "ambiguous"),
        ({"v": torch.zeros(2, 5, device="meta")}, 1, ValueError, "one device"),
        ({"terminated": None}, 1, TypeError, "terminated must be a tensor"),
        ({}, 2, ValueError, "no axis"),
    ],
)
def test_bad_input(change, time_dim, error, message):
    with pytest.raises(error, match=message):
        run("gae", make_inputs((2, 5), "cpu") | change, time_dim)


def test_weighted_returns_need_a_value():
    with pytest.raises(ValueError, match="need value"):
        run("weighted_returns", make_inputs((2, 5), "cpu") | {"v": None}, 1)


@pytest.fixture
def no_plans(monkeypatch):
    monkeypatch.setattr(solve, "_solvers", {})
    monkeypatch.setattr(backends, "_broken", set())


def test_a_back_end_that_cannot_load(monkeypatch, no_plans):
    monkeypatch.setitem(sys.modules, "torchrl_traj.kernels.cpu.scan", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for steps in (5, 6):
            check("gae", make_inputs((2, steps), "cpu"), 1)
    assert ["numba" in str(warning.message) for warning in caught] == [True]
    for name, error in (("numba", RuntimeError), ("jax", ValueError)):
        monkeypatch.setenv("TORCHRL_TRAJ_BACKEND", name)
        with pytest.raises(error, match=name):
            run("gae", make_inputs((2, 5), "cpu"), 1)


def test_a_plan_serves_only_calls_of_its_own_signature(backend_device):
    """One shape, with every other property changed in turn."""
    x = make_inputs((4, 8), backend_device)
    shifted = torch.cat([x["r"].flatten(), x["r"].flatten()])[1:33].view(4, 8)
    for change in [
        {},
        {"r": shifted},
        {"v": x["v"].T.contiguous().T},
        {"nv": x["nv"][:, :1].expand(4, 8)},
        {"v": torch._neg_view(x["v"])},
        {"done": x["done"].float()},
        {"mask": None},
        {"gamma": 0.5, "lmbda": 1},
        {},
    ]:
        for time_dim in (0, 1):
            check("gae", x | change, time_dim)
    assert run("gae", x | {"v": x["v"].clone().requires_grad_()}, 1)[0].requires_grad
    with pytest.raises(ValueError, match="gamma"):
        run("gae", x | {"gamma": 1.5}, 1)


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_long_sum_keeps_its_digits(lanes, real_device):
    reward = torch.full((1_000_000, lanes), 0.1, device=real_device)
    never = torch.zeros_like(reward, dtype=torch.bool)
    total = F.returns(reward, None, None, never, never, gamma=1.0, time_dim=0)[0, 0]
    assert total.item() == pytest.approx(100_000, rel=1e-5)


def test_caps_may_be_tensors_as_in_torchrl():
    one, no = torch.ones(2), torch.zeros(2, dtype=torch.bool)
    caps = {"rho_max": torch.tensor(0.5), "c_max": torch.tensor(0.25)}
    target = F.vtrace(one, one * 0, one * 0, no, no, rho=one, gamma=1.0, time_dim=0, **caps)[1]
    assert target.tolist() == [0.625, 0.5]


@pytest.mark.slow_without_gpu
@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_compiles_to_one_graph(per_step, grad, real_device):
    x = make_inputs((3, 9), real_device, per_step=per_step)
    x["v"].requires_grad_(grad)

    def everything(x):
        return torch.stack([F.rho(x["r"], x["v"])] + [y for kind in KINDS for y in run(kind, x, 1)])

    torch.compiler.reset()
    backend = "aot_eager" if grad or per_step else "inductor"
    assert_near(torch.compile(everything, fullgraph=True, backend=backend)(x), everything(x))


def test_compiles_with_changing_shapes_and_discounts():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: run("vtrace", x, 1), fullgraph=True, backend="aot_eager")
    for steps, gamma in ((5, 0.9), (7, 0.8), (11, 0.7)):
        x = make_inputs((3, steps, 2), "cpu") | {"gamma": gamma}
        x["done"] = x["done"][..., 0]
        assert_near(compiled(x)[0], run("vtrace", x, 1)[0])


@pytest.mark.parametrize("kind", range(4))
def test_opcheck(kind, real_device):
    x = make_inputs((9, 3), real_device)
    names = ("r", "v", "nv", "done", "terminated", "rho", "mask")
    tensors = [None if name == "rho" and kind == 1 else x[name].T for name in names] + [None, None]
    arguments = (tensors, 0.9, 0.8 if kind else None, kind, 1.0, 1.0, 1, [3, 9], torch.float32)
    assert set(torch.library.opcheck(torch.ops.torchrl_traj.scan, arguments).values()) == {
        "SUCCESS"
    }


def test_vmap():
    x = make_inputs((3, 9), "cpu")
    tensors = {name: t for name, t in x.items() if torch.is_tensor(t)}
    assert_near(torch.vmap(lambda t: run("gae", x | t, 0)[0])(tensors), run("gae", x, 1)[0])


def test_concurrent_callers():
    inputs = [make_inputs((64, 512), "cpu", seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: run("gae", x, 1)[0], inputs))
    assert all(torch.equal(y, run("gae", x, 1)[0]) for x, y in zip(inputs, results))


@pytest.mark.parametrize(
    "shape", [pytest.param(s, marks=ON_GPU) for s in [(64, 8), (64, 300), (2, 9000)]]
)
def test_cuda_graph_and_no_host_sync(shape):
    x = make_inputs(shape, "cuda", per_step=True)
    run("vtrace", x, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Capture fails on any host sync.
        captured = run("vtrace", x, 1)[0]
    x["r"].normal_()
    graph.replay()
    assert_near(captured, run("vtrace", x, 1)[0])

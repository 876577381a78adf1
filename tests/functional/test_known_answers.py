"""Numbers from other libraries (credited in tests/cases) and numbers worked out on paper."""

import pytest
import torch

from tests.world import assert_near, cases
from torchrl_traj import functional as F

pytestmark = pytest.mark.quick_on_stand_ins
NAN = float("nan")


def tensors(device, *rows):
    return [torch.tensor(row, dtype=torch.float32, device=device) for row in rows]


@pytest.mark.parametrize("case", cases("mlir_rl"))
def test_mlir_rl(case, backend_device):
    names = ("reward", "value", "next_value", "done", "done", "log_prob", "behavior_log_prob")
    *inputs, target, behavior = tensors(backend_device, *[case[name] for name in names])
    rho = F.rho(target, behavior)
    expected = case["expected"]
    common = {"gamma": case["gamma"], "time_dim": 0}
    assert_near(rho, expected["rho"])
    assert_near(F.returns(*inputs, rho=rho, **common), expected["returns"])
    assert_near(F.gae(*inputs, lmbda=case["lmbda"], **common)[0], expected["gae_advantage"])


@pytest.mark.parametrize("case", cases("rlax"))
def test_rlax(case, backend_device):
    names = ("reward", "value", "next_value", "done", "terminated", "q", "rho")
    r, v, *rest, q, rho = tensors(backend_device, *[case[name] for name in names])
    expected, common = case["expected"], {"gamma": case["gamma"], "time_dim": 0}
    assert_near(F.returns(r, None, *rest, **common), expected["discounted_returns"])
    common["lmbda"] = case["lmbda"]
    assert_near(F.gae(r, v, *rest, **common)[0], expected["gae_advantage"])
    advantage, target = F.vtrace(r, v, *rest, rho=rho, rho_max=case["rho_max"], **common)
    assert_near(advantage, expected["vtrace_advantage"])
    assert_near(target, expected["vtrace_value_target"])
    assert_near(F.retrace(r, q, *rest, rho=rho, **common), expected["retrace"])


def test_nan_at_a_terminal(backend_device):
    inputs = tensors(
        backend_device, [1, 2, 3, 4], [0] * 4, [0, 0, 0, NAN], [0, 1, 0, 1], [0, 1, 0, 1]
    )
    assert F.gae(*inputs, gamma=0.5, lmbda=1, time_dim=0)[0].tolist() == [2, 2, 5, 4]


def test_time_limit(backend_device):
    inputs = tensors(backend_device, [1, 1, 1], [2, 4, 50], [4, 10, 0], [0, 1, 1], [0, 0, 1])
    assert F.gae(*inputs, gamma=0.5, lmbda=1, time_dim=0)[0].tolist() == [2, 2, -49]


def test_unfinished_rollout(backend_device):
    r, nv, no = tensors(backend_device, [1, 1, 1], [8, 8, 8], [0, 0, 0])
    assert F.returns(r, None, nv, no, no, gamma=0.5, time_dim=0).tolist() == [2.75, 3.5, 5]
    assert F.returns(r, None, None, no, no, gamma=0.5, time_dim=0).tolist() == [1.75, 1.5, 1]


@pytest.mark.parametrize("flags", [[[0, 1]], [[[0], [1]]]])
def test_flags_shared_by_agents(flags, backend_device):
    r, done = tensors(backend_device, [[[[1], [2]], [[4], [8]]]], flags)
    result = F.returns(r, None, r * 100, done, done, gamma=0.5, time_dim=1)
    assert result.squeeze(-1).tolist() == [[[3, 6], [4, 8]]]


def test_rho_is_clamped_and_keeps_nan(backend_device):
    target, behavior = tensors(backend_device, [0, -9, NAN], [-9, 0, 0])
    assert_near(F.rho(target, behavior, max_log_ratio=2).log(), [2, -2, NAN])


def test_identities(backend_device):
    r, values = torch.randn(3, 20, device=backend_device), torch.randn(3, 21, device=backend_device)
    terminated = torch.rand(3, 20, device=backend_device) < 0.1
    inputs = (r, values[:, :-1], values[:, 1:], terminated, terminated)
    common = {"gamma": 0.9, "time_dim": 1}
    monte_carlo, one = F.returns(*inputs, **common), torch.ones_like(r)
    assert_near(F.gae(*inputs, lmbda=1, **common)[1], monte_carlo)
    assert_near(F.returns(*inputs, rho=one * 3, **common), monte_carlo)
    advantage, td_lambda = F.gae(*inputs, lmbda=0.7, **common)
    assert_near(
        torch.stack(F.vtrace(*inputs, rho=one, lmbda=0.7, **common)),
        torch.stack([advantage, td_lambda]),
    )
    assert_near(F.retrace(*inputs, rho=one, lmbda=0.7, **common), td_lambda)

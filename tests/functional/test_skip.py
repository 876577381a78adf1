"""``gae(skip=)``."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.world import assert_near
from torchrl_traj import functional

# "." goes on, "T" terminates, "L" hits a time limit, and "M" is masked; each kept or skipped.
STEPS = st.lists(st.tuples(st.sampled_from("....TLM"), st.booleans()), min_size=1, max_size=14)


def by_loop(steps, reward, value, next_value, gamma, lmbda):
    result = [0.0] * len(steps)
    for t in reversed(range(len(steps))):
        kind, skipped = steps[t]
        if skipped or kind == "M":
            continue
        after, later, u = next_value[t], 0.0, t + 1
        while kind == "." and u < len(steps) and steps[u][0] != "M":
            if not steps[u][1]:
                after, later = after if u == t + 1 else value[u], result[u]
                break
            kind, u = steps[u][0], u + 1
        result[t] = reward[t] + gamma * after * (kind != "T") - value[t] + gamma * lmbda * later
    return result


def test_it_is_gae_over_the_kept_steps(backend_device):
    @given(STEPS, st.floats(0, 1), st.floats(0, 1))
    def check(steps, gamma, lmbda):
        numbers, skip = torch.randn(3, len(steps)), torch.tensor([skipped for _, skipped in steps])
        expected = torch.tensor(by_loop(steps, *numbers.tolist(), gamma, lmbda))
        done, terminated, masked = [
            torch.tensor([k in kinds for k, _ in steps]) for kinds in ("TL", "T", "M")
        ]
        given = [*numbers.masked_fill(skip, math.nan), done, terminated, ~masked, skip]
        *given, mask, skip = [x.to(backend_device).expand(2, -1) for x in given]
        given[0] = given[0].unsqueeze(-1)  # The others gain that axis.
        found = functional.gae(*given, gamma=gamma, lmbda=lmbda, time_dim=1, mask=mask, skip=skip)
        assert_near(found[0][1], expected)
        assert_near(found[1][1], (expected + numbers[1]).where((mask & ~skip)[0].cpu(), 0))

    check()


def test_a_known_answer_and_its_gradient():
    skip, end = torch.tensor([False, True, True, False]), torch.tensor([False, False, False, True])
    reward, value = (
        torch.tensor([0.0, 5, 5, 1]),
        torch.tensor([0.25, math.nan, -7, 0.5], requires_grad=True),
    )
    found, _ = functional.gae(
        reward, value, value.roll(-1), end, end, gamma=0.5, lmbda=0.5, time_dim=0, skip=skip
    )
    assert found.tolist() == [0.125, 0, 0, 0.5]
    assert torch.autograd.grad(found[0], value)[0].tolist() == [-1, 0, 0, 0.25]


def test_a_skip_that_does_not_fit_is_named():
    x, no = torch.zeros(4), torch.zeros(4, dtype=torch.bool)
    with pytest.raises(ValueError, match="skip does not broadcast"):
        functional.gae(x, x, x, no, no, gamma=1.0, lmbda=1.0, time_dim=0, skip=no[:3])

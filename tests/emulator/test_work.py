"""What the compiled kernels do that their results do not show."""

import torch

from tests.world import World
from torchrl_traj import HistoryWindows, PrioritizedStepSampler, TrajectoryBuffer, functional
from torchrl_traj.kernels.gpu import trust


def test_aligned_entries_and_rows_move_in_vectors(launches):
    data, buffer = World(2).rollout(8).set("x", torch.rand(2, 8, 48)), TrajectoryBuffer(16)
    x, flag = torch.rand(4, 100), torch.zeros(4, 100, dtype=torch.bool)
    for call, name in [
        (lambda: buffer.extend(data), "scatter"),
        (lambda: buffer.sample(64), "gather"),
        (lambda: functional.gae(x, x, x, flag, flag, gamma=0.9, lmbda=0.9, time_dim=1), "scan"),
    ]:
        call()
        report = [report for report in launches if report.name == name][-1]
        assert report.widths["ld16"] and report.widths["st16"]


def test_a_read_has_no_idle_block(launches):
    buffer = TrajectoryBuffer(16)
    buffer.extend(World(2).rollout(8).select("observation").set("x", torch.rand(2, 8, 256)))
    buffer.sample(64)
    assert (launches[-1].name, launches[-1].grid) == ("gather", (64 * 1024 // 16384 + 1, 1, 1))


def test_the_first_use_checks_what_will_run_and_only_that(launches):
    def use():
        launches.clear()
        history = HistoryWindows({"observation": 2})
        buffer = TrajectoryBuffer(16, history=history, sampler=PrioritizedStepSampler())
        buffer.extend(World(2).rollout(8))
        batch = buffer.sample(4)
        buffer.extend(World(2).rollout(1))
        buffer.update_tensordict_priority(batch.set("td_error", batch["observation"]))
        x, flag = torch.rand(1, 9000), torch.zeros(1, 9000, dtype=torch.bool)
        functional.gae(x, x, x, flag, flag, gamma=0.9, lmbda=0.9, time_dim=1)
        functional.rho(x, x)
        return [report.compiled.hash for report in launches]

    trust.check.cache_clear()
    with_checks, without = use(), use()
    assert set(with_checks) == set(without)
    assert all(with_checks.count(key) >= without.count(key) + 2 for key in without)

"""A mix's rows mean what their members' did, and its locks never wait in a circle."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Categorical
from torchrl.envs import DoubleToFloat, RenameTransform
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss

from tests.world import World, assert_same, make_buffer, seeded
from torchrl_traj import Keys, MixedBuffer, NStep, PrioritizedStepSampler, TrajectoryBuffer

FLAGS = ("done", "terminated", "truncated")
SETS = [set(x) for count in (1, 2, 3) for x in itertools.combinations(FLAGS, count)]


def mix_of(*members, **options):
    named = {str(position): member for position, member in enumerate(members)}
    return MixedBuffer(named, dict.fromkeys(named, 1 / len(named)), **options)


def holding(data, kind="ours", device="cpu", **options):
    buffer = make_buffer(kind, data.numel(), device, **options)
    buffer.extend(data[:, :2].clone()), buffer.extend(data.clone())  # The ring wraps.
    return buffer


def ends(flags, group=("next",)):
    """Steps that go on (action 0), terminate (1) and are truncated (2), as far as flags tell."""
    action = torch.tensor([[0, 1, 2]])
    can_terminate = "terminated" in flags or "done" in flags
    can_truncate = "truncated" in flags or {"done", "terminated"} <= flags
    action = action * torch.tensor([1, can_terminate, can_truncate])
    values = {"done": action > 0, "terminated": action == 1, "truncated": action == 2}
    data = TensorDict(action=action, observation=torch.zeros(1, 3, 1), batch_size=[1, 3])
    return data.update({(*group, name): values[name].unsqueeze(-1) for name in flags})


@pytest.mark.parametrize("group", [("next",), ("next", "agents")])
def test_every_pair_of_flag_sets_keeps_its_meaning(group):
    for one, other in itertools.permutations(SETS, 2):
        batch = mix_of(holding(ends(one, group)), holding(ends(other, group), "plain")).sample(32)
        assert torch.equal(batch[(*group, "done")].view(-1), batch["action"] > 0)
        assert torch.equal(batch[(*group, "terminated")].view(-1), batch["action"] == 1)


def test_dqn_bootstraps_from_a_time_limit_beside_a_member_with_done_alone(backend_device):
    def member(flags):
        data = ends(flags)
        data["next"].update({"observation": data["observation"], "reward": torch.zeros(1, 3, 1)})
        return holding(data, device=backend_device)

    batch = mix_of(member({"done"}), member(set(FLAGS))).sample(64).cpu()
    network = torch.nn.Linear(1, 3)
    network.bias.data.fill_(100)
    loss = DQNLoss(QValueActor(network, spec=Categorical(3)), delay_value=False)
    loss.make_value_estimator(gamma=1.0)
    loss(batch)
    assert torch.equal(batch["td_error"].view(-1), (batch["action"] == 1) * 100.0**2)
    assert (batch["action"] == 2).any()


def test_flags_under_other_names_keep_their_meaning():
    renamed = ends(set(FLAGS)).rename_key_(("next", "terminated"), ("next", "fell"))
    members = holding(renamed, keys=Keys(terminated="fell")), holding(ends(set(FLAGS)))
    batch = mix_of(*members).sample(32)
    assert torch.equal(batch["next", "terminated"].view(-1), batch["action"] == 1)


def test_an_out_keeps_a_flag_of_a_member_that_gives_no_row():
    mix = mix_of(holding(ends({"done"})), holding(ends(set(FLAGS))))
    out = mix.sample(32)
    mix.shares = {"0": 1, "1": 0}
    assert torch.equal(mix.sample(out=out)["next", "terminated"].view(-1), out["action"] == 1)


def entries(*names, dtype=torch.float32):
    return TensorDict({name: torch.ones(1, 3, dtype=dtype) for name in names}, [1, 3])


def test_named_observations_must_be_in_the_batch():
    named = holding(entries("task_id", "board"), keys=Keys(observation="board"))
    with pytest.raises(ValueError, match="names 'board'.*the member '1' lacks it"):
        mix_of(named, holding(entries("task_id", "grid"))).sample(4)
    renaming = RenameTransform(["grid"], ["board"])
    renamed = holding(entries("grid"), keys=Keys(observation="grid"), transform=renaming)
    assert "board" in mix_of(named, renamed).sample(4)


def test_an_observation_that_looks_like_bookkeeping_can_be_named():
    one, other = entries("board_index", "seed"), entries("board_index", "level")
    with pytest.raises(ValueError, match=r"no observations.*Keys\(observation="):
        mix_of(holding(one), holding(other)).sample(4)
    named = holding(one, keys=Keys(observation="board_index"))
    assert "board_index" in mix_of(named, holding(other)).sample(4)


def test_float64_beside_float32_names_a_cure_that_works():
    wide = holding(entries("observation", dtype=torch.float64))
    mix = mix_of(holding(entries("observation")), wide)
    with pytest.raises(ValueError, match=r"append_transform\(DoubleToFloat\(\)\) on '1'"):
        mix.sample(4)
    wide.append_transform(DoubleToFloat())
    assert mix.sample(4)["observation"].dtype is torch.float32


def test_members_must_sum_the_same_entries():
    data = World(1).rollout(4)
    data["next", "cost"] = data["next", "reward"]
    summing = holding(data, n_step=NStep(2, 0.5, sums=["cost"]))
    with pytest.raises(ValueError, match="same sums="):
        mix_of(summing, holding(data, n_step=NStep(2, 0.5)))
    assert len(mix_of(summing, holding(data)).sample(4)) == 4


def test_a_member_that_prefetches_is_refused():
    with pytest.raises(ValueError, match="without prefetch="):
        mix_of(holding(entries("observation"), "plain", prefetch=2, batch_size=32))


@pytest.mark.parametrize("kind", ["plain", "tensordict"])
@pytest.mark.parametrize("way", ["dumps", "state_dict"])
def test_an_empty_stock_member_is_saved(kind, way, tmp_path):
    def make(seed):
        return mix_of(holding(entries("observation")), make_buffer(kind, 8, generator=seeded(seed)))

    saved, loaded = make(0), make(1)
    loaded.buffers["1"].extend(entries("observation"))
    if way == "dumps":
        saved.dumps(tmp_path), loaded.loads(tmp_path)
    else:
        loaded.load_state_dict(saved.state_dict())
    assert len(loaded) == 3
    for mix in (saved, loaded):
        mix.buffers["1"].extend(entries("observation"))
    assert torch.equal(
        *[mix.buffers["1"].sample(20, True)[1]["index"][0] for mix in (saved, loaded)]
    )


def test_a_subset_of_another_member_resumes_with_it(tmp_path):
    def make(seed):
        options = {"sampler": PrioritizedStepSampler(), "generator": seeded(seed)}
        whole = holding(World(2).rollout(12), **options)
        return mix_of(whole, whole.subset([0, 1]), generator=seeded(seed))

    saved, loaded = make(0), make(1)
    batch = saved.sample(16)
    saved.update_tensordict_priority(batch.set("td_error", batch["action"].float()))
    saved.dumps(tmp_path), loaded.loads(tmp_path)
    assert_same(loaded.sample(32), saved.sample(32))


def test_an_outdated_subset_without_a_share_does_not_stop_a_save(tmp_path):
    whole = holding(data := World(2).rollout(12))
    mix = mix_of(whole, whole.subset([0]))
    mix.shares = {"0": 1, "1": 0}
    whole.extend(data)
    mix.dumps(tmp_path), mix.loads(tmp_path), mix.load_state_dict(mix.state_dict())
    assert len(mix.sample(4)) == 4


class Watched:
    """A lock that notes each lock that a thread holds as it takes this one."""

    held = threading.local()

    def __init__(self, name, pairs):
        self.name, self.pairs, self.lock = name, pairs, threading.RLock()

    def __enter__(self):
        names = vars(self.held).setdefault("names", [])
        if self.name not in names:
            self.pairs.update((name, self.name) for name in names)
        names.append(self.name)
        self.lock.acquire()

    def __exit__(self, *error):
        self.held.names.pop()
        self.lock.release()


class LoadsItself(TrajectoryBuffer):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


def test_locks_are_taken_in_one_order_before_and_after_a_load():
    data, pairs = World(2).rollout(4), set()
    plain = [TrajectoryBuffer(8), TrajectoryBuffer(8), LoadsItself(8)]
    members = [
        *plain,
        TrajectoryBuffer(8, transform=torch.clone, n_step=NStep(2, 0.5)),
        parent := TrajectoryBuffer(8),
    ]
    for name, member in enumerate(members):
        member._store._threads = Watched(name, pairs)
        member.extend(data)
    mix = mix_of(*members[:-1], parent.subset([0]))
    for _ in range(8):
        mix.sample(10), mix.load_state_dict(mix.state_dict())
        for one, other in itertools.permutations(members, 2):
            one + other
    assert len(pairs) == 10 and not any((b, a) in pairs for a, b in pairs)


def test_threads_that_add_load_and_draw_all_finish():
    one, other = [holding(World(2).rollout(4)) for _ in range(2)]
    mix = mix_of(one, other)
    state = mix.state_dict()
    jobs = [lambda: one + other, lambda: mix.load_state_dict(state), lambda: mix.sample(4)]
    pool = ThreadPoolExecutor(3)
    running = [pool.submit(lambda job=job: [job() for _ in range(40)]) for job in jobs]
    assert [len(future.result(timeout=120)) for future in running] == [40] * 3
    pool.shutdown()

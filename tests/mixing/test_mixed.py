"""``MixedBuffer``, and batches that know their own buffer."""

import pickle

import pytest
import torch
from tensordict import TensorDict
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from torchrl.trainers.algorithms import SACTrainer

from tests.gym.test_collector import tanh_actor
from tests.test_trainers import assert_linked, collector, trained
from tests.world import MASK, World, assert_same, make_buffer, seeded
from torchrl_traj import (
    Goal,
    MixedBuffer,
    NStep,
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    trajectories,
)


def filled(number, kind="ours", **options):
    """A wrapped buffer whose steps all have the action ``number``."""
    world, buffer = (
        World(2, seed=number),
        make_buffer(kind, 16, generator=seeded(number), **options),
    )
    for _ in range(3):
        data = world.rollout(4)
        data["action"].fill_(number)
        buffer.extend(data.reshape(-1) if options.get("ndim") == 1 else data)
    return buffer


def mixed(*members, shares=None, **options):
    names = "abc"[: len(members)]
    shares = shares or [1 / len(members)] * len(members)
    return MixedBuffer(
        dict(zip(names, members)), dict(zip(names, shares)), generator=seeded(), **options
    )


@pytest.mark.parametrize(
    ("shares", "size", "counts"),
    [([0.5, 0.3, 0.2], 7, [4, 2, 1]), ([0.29, 0.71, 0], 100, [29, 71, 0]), (None, 4, [2, 1, 1])],
)
def test_shares_are_exact(shares, size, counts):
    batch = mixed(*map(filled, range(3)), shares=shares).sample(size)
    assert batch["source"].bincount(minlength=3).tolist() == counts
    assert torch.equal(batch["source"], batch["action"])


def test_rows_are_shuffled_and_shares_may_change():
    mix = mixed(filled(0), filled(1), batch_size=400)
    assert all(0.3 < chunk.float().mean() < 0.7 for chunk in mix.sample()["source"].chunk(4))
    mix.shares = {"b": 0.75, "a": 0.25}
    assert next(iter(mix))["source"].sum() == 300 and len(mix) == 32


def test_an_empty_members_share_goes_to_the_others():
    late = TrajectoryBuffer(16, n_step=NStep(5, 0.5, "drop"))
    mix = mixed(filled(0), late, filled(2), shares=[0.1, 0.6, 0.3], writes_to="b")
    assert mix.sample(8)["source"].bincount().tolist() == [2, 0, 6]
    world = World(2, ending=0)
    mix.add(world.rollout(1)[:, 0])
    assert mix.sample(8)["source"].bincount().tolist() == [2, 0, 6]
    mix.extend(world.rollout(5))
    assert mix.sample(10)["source"].bincount().tolist() == [1, 6, 3]


@pytest.mark.parametrize(
    "stock", [{"kind": "tensordict", "ndim": 1}, {"kind": "plain", "memmap": True}]
)
def test_each_member_keeps_its_own_ways(stock, backend_device):
    own = filled(
        0,
        device=backend_device,
        sampler=PrioritizedStepSampler(),
        n_step=NStep(3, 0.5),
        batch_size=5,
    )
    mix = mixed(own, filled(1, **stock))
    batch = mix.sample(40)
    ours, theirs = [batch[batch["source"] == source] for source in (0, 1)]
    assert ours["steps_to_next_obs"].max() == 3 and "endpoint_index" not in batch
    assert all((theirs[key] == 1).all() for key in (MASK, "steps_to_next_obs", "priority_weight"))

    mix.write_back(
        batch.set("latent", batch["observation"] * 2 + batch["source"][:, None]), "latent"
    )
    for source, member in enumerate(mix.buffers.values()):
        held = trajectories(member)
        known = ~held["latent"].isnan()
        assert torch.equal(held["latent"][known], held["observation"][known] * 2 + source)
        assert known.sum() == len(batch["observation"][batch["source"] == source].unique())


@pytest.mark.parametrize("kind", ["ours", "tensordict"])
def test_priorities_go_to_each_steps_own_buffer(kind):
    members = [
        filled(n, k, sampler=PrioritizedStepSampler(alpha=1.0))
        for n, k in enumerate(("ours", kind))
    ]
    mix = mixed(*members)
    batch = mix.sample(2)
    mix.update_tensordict_priority(batch.set("td_error", torch.full([2], 1e9)))
    for step in batch.unbind(0):
        assert (members[step["source"]].sample(20)["observation"] == step["observation"]).all()


def test_a_buffer_skips_the_steps_of_another_and_those_from_before_a_load(backend_device):
    a = filled(0, device=backend_device, sampler=PrioritizedStepSampler(alpha=1.0))
    state, early = a.state_dict(), a.sample(4)
    foreign = a.copy().sample(4)
    a.load_state_dict(state)
    batch = torch.cat([own := a.sample(1), early, foreign])
    batch["td_error"] = torch.tensor([1e3] + [1e9] * 8)
    a.update_tensordict_priority(batch)
    a.write_back(batch, "td_error")
    assert (a.sample(50)["observation"] == own["observation"]).float().mean() > 0.9
    assert a["td_error"].nansum() == 1e3


def test_slices_are_shared_out_whole():
    members = [filled(n, sampler=TrajectorySliceSampler(2, burn_in=1, pad=True)) for n in (0, 1)]
    batch = mixed(*members, shares=[0.7, 0.3]).sample(10)
    assert batch.shape == (5, 3) and batch.names == [None, "time"]
    assert sorted(batch["source"].tolist()) == [[0] * 3] * 4 + [[1] * 3]


def test_checkpoints(tmp_path):
    def make():
        return mixed(filled(0), filled(1, "tensordict"), batch_size=8, writes_to="a")

    mix, from_folder, from_state = make(), make(), make()
    mix.extend(World(2, seed=5).rollout(3), continues=False)
    mix.shares = {"a": 0.25, "b": 0.75}
    for _ in range(2):
        mix.sample(), mix.dumps(tmp_path)
    from_folder.loads(tmp_path), from_state.load_state_dict(mix.state_dict())
    twins, expected = (from_folder, from_state, pickle.loads(pickle.dumps(mix))), mix.sample()
    for twin in twins:
        assert_same(twin.sample(), expected)
    with pytest.raises(ValueError, match="has the members"):
        mixed(filled(0)).loads(tmp_path)


@pytest.mark.filterwarnings("ignore:.*Trainer is an experimental")
def test_a_trainer_takes_it():
    actor = tanh_actor()
    loss = SACLoss(actor, ValueOperator(MLP(4, 1, depth=0), ["observation", "action"]))
    offline, online = [
        TrajectoryBuffer(120, num_envs=4, n_step=NStep(3, 0.99), batch_size=128) for _ in "ab"
    ]
    offline.extend(next(iter(collector("SameStep", "Pendulum-v1", None, 80))))
    mix = mixed(offline, online, writes_to="b", batch_size=32)
    parts = {"collector": collector("SameStep", "Pendulum-v1", actor, 8), "replay_buffer": mix}
    trained(SACTrainer, loss, target_net_updater=SoftUpdate(loss, tau=0.1), **parts)
    assert_linked(online)
    assert len(offline) == 80


def holding(x):
    buffer = TrajectoryBuffer(4)
    buffer.extend(TensorDict(x=x.expand(1, 2, -1), batch_size=[1, 2]))
    return buffer


@pytest.mark.parametrize(
    ("act", "error", "words"),
    [
        (lambda: mixed(filled(0), filled(1), shares=[0.5, 0.4]), ValueError, "sum to 1, got 0.9"),
        (lambda: MixedBuffer({"a": filled(0)}, {"b": 1}), ValueError, "one entry for each"),
        (lambda: mixed(filled(0), writes_to="z"), ValueError, "names no member"),
        (lambda: mixed(filled(0)).extend(World(2).rollout(1)), RuntimeError, "writes_to="),
        (lambda: mixed(TrajectoryBuffer(4)).sample(1), RuntimeError, "is empty"),
        (
            lambda: mixed(holding(torch.ones(2)), holding(torch.ones(3))).sample(2),
            ValueError,
            r"'x' is torch.float32 \[2\] in 'a' but torch.float32 \[3\] in 'b'",
        ),
        (
            lambda: mixed(holding(torch.ones(2)), holding(torch.ones(2).byte())).sample(2),
            ValueError,
            "float32.*uint8",
        ),
        (
            lambda: mixed(filled(0), filled(1, sampler=TrajectorySliceSampler(1))).sample(2),
            ValueError,
            "like samplers",
        ),
    ],
)
def test_bad_input(act, error, words):
    with pytest.raises(error, match=words):
        act()


@pytest.mark.parametrize("kind", ["n-step", "prioritized slices", "goals"])
def test_members_that_read_straight_into_the_batch_give_what_their_own_batches_do(
    kind, backend_device
):
    def drawn(**options):
        members = {}
        for seed, name in enumerate("ab"):
            own = {
                "n-step": {"n_step": NStep(3, 0.5) if seed else None},
                "prioritized slices": {
                    "sampler": (
                        PrioritizedTrajectorySliceSampler if seed else TrajectorySliceSampler
                    )(2, burn_in=1, pad=True)
                },
                "goals": {"goals": {"goal": Goal("observation", future=0.5, random=0.5)}},
            }[kind]
            members[name] = TrajectoryBuffer(
                20, device=backend_device, generator=seeded(seed), **own, **options
            )
            world = World(2, seed, padding=0.2 * seed)
            for _ in range(2):
                members[name].extend(world.rollout(7).set(f"only_{name}", torch.ones(2, 7)))
        mix = MixedBuffer(members, {"a": 0.25, "b": 0.75}, generator=seeded(2))
        return mix.sample(16).cpu()

    straight, copied = drawn(), drawn(transform=lambda batch: batch)
    assert_same(straight, copied)
    assert "only_a" not in straight and straight["source"].float().mean() == 0.75

"""All that TrajectoryBuffer inherits from TorchRL is right, or is refused with the cure."""

import copy
import inspect
import pickle
import threading

import pytest
import torch
from torch.utils.data import DataLoader
from torchrl.data import (
    LazyTensorStorage,
    RandomSampler,
    ReplayBuffer,
    RoundRobinWriter,
    TensorDictReplayBuffer,
)
from torchrl.envs import RewardScaling

from tests.world import MASK, World, assert_same, seeded, uids
from torchrl_traj import (
    HistoryWindows,
    NStep,
    StepSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    trajectories,
)

# When TorchRL adds a name, decide what it must do with a ring, test that here, and list it.
MEMBERS = """add append_transform as_dataset as_remote batch_size can_sample client dim_extend
    dump dumps empty export
    extend initialized insert_transform is_alive load load_state_dict loads mark_update next
    query read_all_in_order register_load_hook register_save_hook sample sampler save
    service_backend set_ set_at_ set_rng set_sampler set_storage set_writer share shutdown start
    state_dict stats storage submit_update_if_present synchronize transform update_
    update_if_present update_priority update_tensordict_priority wait_until_sampleable write_all
    write_count writer"""
ARGUMENTS = """batch_size checkpointer collate_fn compilable consume_after_n_samples delayed_init
    dim_extend generator kwargs pin_memory prefetch priority_key sample_unit sampler self
    service_backend service_backend_options shared storage transform transform_factory transport
    transport_options writer"""


def test_no_inherited_name_is_new():
    assert {name for name in dir(TensorDictReplayBuffer) if name[0] != "_"} == set(MEMBERS.split())
    constructors = [
        inspect.signature(cls.__init__) for cls in (ReplayBuffer, TensorDictReplayBuffer)
    ]
    assert {name for one in constructors for name in one.parameters} == set(ARGUMENTS.split())


def demanding(**options):
    """A wrapped ring, of which max_rollouts holds 6 rows of 10; with history and store_once."""
    world = World(2, seed=1, is_init=True, padding=0.1)
    history = HistoryWindows({"observation": 2})
    buffer = TrajectoryBuffer(
        20, max_rollouts=2, history=history, store_once=["observation"], **options
    )
    for _ in range(4):
        buffer.extend(world.rollout(3))
    return buffer, world


def held(world, field="uid"):
    return [[getattr(step, field) for step in lane] for lane in world.held(6)]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"consume_after_n_samples": 1}, r"StepSampler\(replacement=False\)"),
        ({"delayed_init": True}, "Leave out delayed_init="),
        ({"dim_extend": 0}, "Leave out dim_extend="),
        ({"shared": True, "compilable": True}, "Leave that out"),
        ({"batch_size": 10**12}, "at most 268,435,456"),
    ],
)
def test_arguments_that_could_not_take_effect_are_refused(options, advice):
    with pytest.raises(ValueError, match=advice):
        TrajectoryBuffer(20, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: NStep(10**9, 0.9),
        lambda: TrajectorySliceSampler(10**9, pad=True),
        lambda: TrajectorySliceSampler(2, burn_in=10**9),
        lambda: HistoryWindows({"observation": 10**9}),
        lambda: demanding()[0].sample(10**12),
        lambda: demanding(sampler=RandomSampler())[0].sample(10**12),
        lambda: demanding(sampler=TrajectorySliceSampler(1, burn_in=10**7))[0].sample(1000),
        lambda: demanding()[0].loader(10**12),
    ],
)
def test_absurd_sizes_are_refused_at_once(make):
    with pytest.raises(ValueError, match="must be at most"):
        make()


def test_factories_and_other_arguments_work():
    buffer, world = demanding(
        sampler=lambda: StepSampler(False),
        transform_factory=lambda: RewardScaling(1.0, 0.0, [("next", "reward")]),
        collate_fn=lambda batch: batch.set("collated", torch.ones(batch.shape)),
        compilable=True,
    )
    batch = buffer.sample(3)
    assert batch["collated"].all() and (batch["next", "reward"] - 1).abs().max() < 1e-3
    assert uids(trajectories(buffer)) == held(world)
    assert not {"index", "index_serial"} & set(buffer.sample(3, include_info=False).keys())


def test_methods_that_could_not_be_right_are_refused():
    buffer = demanding(shared=True)[0]
    for name in ("set_storage", "set_writer"):
        with pytest.raises(TypeError, match="Build a new one"):
            getattr(buffer, name)(print)


def test_counts():
    buffer = demanding(batch_size=4)[0]
    buffer.sample(), buffer.sample(wait=True), buffer.next()
    expected = {"size": 12, "storage_size": 12, "utilization": 0.6, "write_count": 12}
    expected |= {"sample_calls": 3, "samples_returned": 12}
    for stats in (buffer.stats(), buffer.copy().stats()):
        assert {name: stats[name] for name in expected} == expected


def test_export_and_query_see_the_held_steps_with_all_their_entries():
    class Exporter:
        def to_external(self, dataset):
            return torch.stack([dataset[i] for i in range(len(dataset))])

    buffer, world = demanding(transform=RewardScaling(7.0, 0.0, [("next", "reward")]))
    exported = buffer.export(Exporter())
    assert uids(exported["next"]) == sum(held(world, "next_uid"), [])
    assert "observation_history" in exported
    found = torch.cat([getattr(episode, "data", episode) for episode in buffer.query()])
    real = [step.uid for lane in world.held(6) for step in lane if step.mask]
    assert sorted(uids(found)) == sorted(real)
    assert (found["next", "reward"] - 7).abs().max() < 1e-3


def test_what_is_read_can_be_written_back_unchanged():
    buffer = demanding()[0]
    before = buffer.storage[:].clone()
    data = buffer.read_all_in_order().exclude("observation", ("next", "observation"))
    assert (data[MASK] != buffer.storage[:][MASK].T[:, [0, 1, 6, 7, 8, 9]]).any()
    buffer.write_all(data)
    assert_same(buffer.storage[:], before)


def test_setting_steps_applies_the_inverse_transform():
    scaling = RewardScaling(0.0, 2.0, [("next", "reward")])
    scaling.in_keys_inv = scaling.out_keys_inv = [("next", "reward")]
    scaling._inv_apply_transform = lambda x: x / 2
    buffer = TrajectoryBuffer(20, transform=scaling)
    buffer.extend(data := World(2).rollout(4))
    buffer[0] = buffer[0]
    assert torch.equal(buffer["next", "reward"], data["next", "reward"])


@pytest.mark.parametrize("later", [False, True])
def test_a_conditional_update_skips_steps_that_have_gone(later):
    buffer, world = demanding(writer=RoundRobinWriter(track_generations=True), generator=seeded())
    batch = buffer.sample(32)
    buffer.extend(world.rollout(3))
    update = {
        "index": batch["index"],
        "generation": batch["index_generation"],
        "patch": {"action": -batch["action"]},
    }
    result = (
        buffer.submit_update_if_present(**update).result()
        if later
        else buffer.update_if_present(**update)
    )
    present = set(sum(held(world), []))
    assert result.updated.tolist() == [uid in present for uid in uids(batch)]
    actions = trajectories(buffer)["action"]
    assert set((-actions[actions < 0]).tolist()) == present & set(uids(batch)) != set()


def test_waiting():
    buffer, cancelled = TrajectoryBuffer(20, batch_size=2), threading.Event()
    with pytest.raises(TimeoutError):
        buffer.sample(wait=True, timeout=0.01)
    cancelled.set()
    assert not buffer.wait_until_sampleable(cancel_event=cancelled)
    threading.Timer(0.02, buffer.extend, [World(2).rollout(2)]).start()
    assert len(buffer.sample(wait=True, timeout=60)) == 2
    buffer.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        buffer.sample()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_sees_later_writes(workers):
    buffer, world = demanding(batch_size=8)
    options = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    batches = DataLoader(
        buffer.as_dataset(num_batches=2),
        None,
        num_workers=workers,
        collate_fn=lambda x: x,
        **options,
    )
    for _ in range(2):
        assert set(uids(torch.cat(list(batches)))) <= set(sum(held(world), []))
        buffer.extend(world.rollout(3))


def test_columns_that_others_move_into_shared_memory_are_followed():
    buffer, world = demanding()
    buffer.sample(4)
    buffer.storage[:]["action"].share_memory_()
    buffer.extend(world.rollout(3))
    assert uids(trajectories(buffer)) == held(world)


class Tagged(TrajectoryBuffer):
    def __init__(self, tag):
        self.tags = [tag]
        super().__init__(20)
        self.itself = self


@pytest.mark.parametrize(
    "how", [copy.deepcopy, TrajectoryBuffer.copy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_subclasses_copy_and_pickle(how):
    buffer = Tagged("a")
    buffer.extend(data := World(2).rollout(3))
    twin = how(buffer)
    buffer.tags.append("b")
    assert (type(twin), twin.tags) == (Tagged, ["a"])
    assert twin.itself is twin and uids(trajectories(twin)) == uids(data)


def test_a_stock_buffer_may_read_the_storage_but_not_write_it():
    buffer, world = demanding()
    assert isinstance(buffer.storage, LazyTensorStorage)
    reader = ReplayBuffer(storage=buffer.storage, sampler=StepSampler())
    assert set(uids(reader.sample(32))) <= set(sum(held(world), []))
    reader.extend(buffer.storage[:2].transpose(0, 1).clone())
    with pytest.raises(RuntimeError, match="Another buffer wrote"):
        buffer.sample(2)
    buffer.empty()
    buffer.extend(world.rollout(6))
    assert uids(trajectories(buffer)) == held(world)


@pytest.mark.parametrize("lanes", [1, 2, 5])
def test_a_column_in_the_layout_of_indexing_is_refused_by_set_with_the_cure(lanes):
    buffer, key = TrajectoryBuffer(25), ("next", "reward")
    buffer.extend(data := World(lanes).rollout(5))
    with pytest.raises(ValueError, match=r"write buffer\[key\] = values"):
        buffer.set_(key, buffer[key] - 1)
    with pytest.raises(ValueError, match=rf"needs values of shape \[5, {lanes}, 1\]"):
        buffer.set_(key, torch.ones(5, lanes, 3))
    buffer[key] = buffer[key] - 1
    buffer.set_(key, buffer[key].transpose(0, 1) - 1)
    assert torch.equal(buffer[key], data[key] - 2)

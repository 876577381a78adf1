import copy
import pickle
import re
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from torch.utils.data import DataLoader
from torchrl.data import RandomSampler

from tests.kernels.test_back_ends import HISTORY, examples, filled
from tests.world import World, assert_same, identity_critic, seeded, uids, worlds
from torchrl_traj import (
    GAETransform,
    HistoryWindows,
    Keys,
    NStep,
    PrioritizedStepSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    refresh,
    trajectories,
)


def bytes_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def saved(tmp_path):
    buffer = TrajectoryBuffer(100)
    buffer.extend(World(2).rollout(10))
    buffer.dumps(tmp_path)
    return buffer


def test_it_gives_what_the_saved_ring_gave(backend_device, tmp_path):
    @examples(20)
    @given(worlds())
    def run(world):
        reads = {"n_step": NStep(3, 0.5), "offsets": {"action": [-2, 1]}}
        options = {"history": HISTORY, "store_once": ["observation"]} | reads
        buffer, _ = filled(world, 8, backend_device, **options)
        buffer.dumps(tmp_path)
        opened = TrajectoryBuffer.open(tmp_path, **reads)
        assert_same(trajectories(opened), trajectories(buffer).cpu())
        if buffer.can_sample(1):
            items = range(len(buffer.dataset()))
            found, expected = [x.dataset()[items].exclude("index_serial") for x in (opened, buffer)]
            assert_same(found, expected.cpu())

    run()


def test_it_needs_no_word_of_how_the_buffer_was_built(tmp_path):
    keys = Keys(done="over", value="v", mask=None)
    history = HistoryWindows({"observation": 3, "action": 1}, pad="repeat")
    buffer = TrajectoryBuffer(100, keys=keys, history=history, max_rollouts=2)
    world = World(2)
    for _ in range(3):
        data = world.rollout(4).rename_key_(("next", "done"), ("next", "over"))
        buffer.extend(data.set_non_tensor("task", "lift"))
    refresh(buffer, critic=identity_critic(), keys=Keys(value="state_value"))
    buffer.dumps(tmp_path)
    opened = TrajectoryBuffer.open(tmp_path)
    assert_same(trajectories(opened), trajectories(buffer))
    assert opened.sizes == buffer.sizes and opened.sample(2)["task"] == ["lift"] * 2


@pytest.mark.parametrize(
    "sampler", [RandomSampler, PrioritizedStepSampler, lambda: TrajectorySliceSampler(2)]
)
def test_reading_options(saved, tmp_path, sampler):
    options = {"history": HISTORY, "batch_size": 6}
    loaded = TrajectoryBuffer(20, sampler=sampler, generator=seeded(), **options)
    loaded.extend(trajectories(saved))
    opened = TrajectoryBuffer.open(tmp_path, sampler=sampler, generator=seeded(), **options)
    assert_same(*[x.sample().exclude("index_serial") for x in (opened, loaded)])


def test_the_columns_are_the_files_and_are_not_read(saved, tmp_path):
    column = TrajectoryBuffer.open(tmp_path, verify=False).storage[:]["action"]
    mappings = re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text())
    (mapping,) = [x for x in mappings if int(x.partition("-")[0], 16) == column.data_ptr()]
    assert str(tmp_path) in mapping and re.search(r"Rss: +0 kB", mapping)


def test_every_write_is_an_error_and_the_folder_stays(saved, tmp_path):
    before, data = bytes_in(tmp_path), trajectories(saved)
    opened = TrajectoryBuffer.open(tmp_path, sampler=PrioritizedStepSampler())
    batch = opened.sample(4).set("td_error", torch.ones(4))
    for write in (
        lambda: opened.extend(data),
        lambda: opened.add(data[:, 0]),
        lambda: opened.add_episodes([data[0]]),
        opened.empty,
        lambda: opened.write_back(batch, "td_error"),
        lambda: opened.set_("action", torch.zeros(10, 2).long()),
        lambda: opened.__setitem__((0, 0), data[0, 0]),
        lambda: refresh(opened, critic=identity_critic(), transform=GAETransform(0.9, 0.9)),
        lambda: opened.loads(tmp_path),
        lambda: opened.load_state_dict(saved.state_dict()),
        lambda: opened.dumps(tmp_path),
    ):
        with pytest.raises(TypeError, match="read-only"):
            write()
    opened.update_tensordict_priority(batch)
    assert_same(trajectories(opened), data)
    opened.storage[:]["observation"].zero_()
    assert bytes_in(tmp_path) == before


def test_copies_can_be_written(saved, tmp_path):
    opened = TrajectoryBuffer.open(tmp_path)
    for twin in (opened.copy(), copy.deepcopy(opened), pickle.loads(pickle.dumps(opened))):
        assert_same(trajectories(twin), trajectories(saved))
        twin.empty()
    assert len(opened) == 20


def test_bad_folders_and_options(saved, tmp_path):
    with pytest.raises(TypeError, match="no capacity="):
        TrajectoryBuffer.open(tmp_path, capacity=5)
    with pytest.raises(KeyError, match="absent"):
        TrajectoryBuffer.open(tmp_path, offsets={"absent": [0]})
    file = next(x for x in sorted(tmp_path.rglob("*.bin")) if x.stat().st_size == 80)
    file.write_bytes(b"\1" * 80)
    with pytest.raises(ValueError, match="checksum"):
        TrajectoryBuffer.open(tmp_path)
    assert len(TrajectoryBuffer.open(tmp_path, verify=False)) == 20
    file.write_bytes(b"\1")
    with pytest.raises(ValueError, match="truncated"):
        TrajectoryBuffer.open(tmp_path, verify=False)
    TrajectoryBuffer(5).dumps(tmp_path)
    with pytest.raises(ValueError, match="no steps"):
        TrajectoryBuffer.open(tmp_path)


@pytest.mark.slow
def test_a_worker_never_reads_a_later_save(saved, tmp_path, capfd):
    opened = TrajectoryBuffer.open(tmp_path)
    expected, dataset = trajectories(saved), opened.dataset()
    saved.extend(World(2, seed=1).rollout(3), continues=False)
    saved.dumps(tmp_path)
    assert_same(trajectories(opened), expected)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
    assert "Open it again" in capfd.readouterr().err


@pytest.mark.parametrize("release", ["version_1", "second_release", "third_release"])
def test_released_checkpoints_open(release, tmp_path):
    zipfile.ZipFile(Path(__file__).parents[1] / f"released/{release}.zip").extractall(tmp_path)
    count = 0
    for manifest in tmp_path.rglob("manifest.json"):
        text = manifest.read_text()
        if "torchrl_traj.TrajectoryBuffer" in text and re.search('"written": [1-9]', text):
            opened = TrajectoryBuffer.open(manifest.parent)
            loaded = opened.copy()
            assert_same(trajectories(loaded), trajectories(opened))
            count += 1
    assert count


def test_copies_of_an_opened_buffer_have_the_saved_capacity(tmp_path):
    world, saved, other = World(2), TrajectoryBuffer(1000), TrajectoryBuffer(1000)
    saved.extend(first := world.rollout(10))
    saved.dumps(tmp_path)
    other.extend(second := world.rollout(10))
    opened, restored = TrajectoryBuffer.open(tmp_path), TrajectoryBuffer(1000)
    restored.load_state_dict(opened.state_dict())
    copies = [opened.copy(), pickle.loads(pickle.dumps(opened)), restored]
    for copy_ in copies:
        copy_.extend(second)
    for whole in (*copies, opened + other):
        assert uids(trajectories(whole)) == uids(torch.cat([first, second], 1))

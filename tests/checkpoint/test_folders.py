"""A save touches only what is its own, and a load takes a checkpoint as nothing but data."""

import json
import multiprocessing
import os
import pickle
import signal
import threading
import zlib
from pathlib import Path

import pytest
import torch
from tensordict import NonTensorData, TensorDict
from torchrl.data import SamplerWithoutReplacement

from tests.checkpoint.shortages import contents, empty, filled
from tests.world import World, make_buffer, uids
from torchrl_traj import (
    MixedBuffer,
    PrioritizedStepSampler,
    Recorder,
    StepSampler,
    TrajectoryBuffer,
    trajectories,
)


def tree(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def forge(folder, change):
    """Edits a manifest as a sender could, with checksums that hold."""
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["crc32"]
    data = folder / manifest["folder"]
    change(manifest, data)
    for file in data.rglob("*") if data.exists() else ():
        if file.is_file():
            content = file.read_bytes()
            manifest["files"][file.relative_to(data).as_posix()] = [
                len(content),
                zlib.crc32(content),
            ]
    manifest["crc32"] = zlib.crc32(json.dumps(manifest).encode())
    (folder / "manifest.json").write_text(json.dumps(manifest))


def stock(steps=3, **options):
    buffer = make_buffer("tensordict", 12, **options)
    buffer.extend(World(2).rollout(steps).select("observation", "next"))
    return buffer


SAVERS = {
    "buffer": lambda: filled("plain", 1),
    "recorder": lambda: Recorder(2),
    "sampler": StepSampler,
    "mix": lambda: filled("mixed", 1),
}


@pytest.mark.parametrize("first", [*SAVERS, "stock"])
def test_a_save_replaces_only_its_own_kind(first, tmp_path):
    SAVERS.get(first, stock)().dumps(tmp_path)
    before = tree(tmp_path)
    for second in SAVERS.keys() - {first}:
        with pytest.raises(FileExistsError, match="holds a .*checkpoint.*folder"):
            SAVERS[second]().dumps(tmp_path)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("text", ['{"name": "my run"}', "[1]", "notes"])
def test_the_users_manifest_stays(text, tmp_path):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(FileExistsError, match="no checkpoint's"):
        Recorder(2).dumps(tmp_path)
    assert tree(tmp_path) == {tmp_path / "manifest.json": text.encode()}


def test_the_users_files_stay(tmp_path):
    for name in (f"data-{'a' * 32}/results.csv", "data-mine.claim", "data-mine/x", "model.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    before = tree(tmp_path)
    Recorder(2).dumps(tmp_path)
    forge(tmp_path, lambda manifest, _: manifest.update(folder="data-mine"))
    for _ in range(2):
        Recorder(2).dumps(tmp_path)
    assert before.items() <= tree(tmp_path).items()


def _killed_at(name, buffer, folder):
    real = getattr(os, name)

    def kill(*args):
        real(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(os, name, kill)
    buffer.dumps(folder)


@pytest.mark.slow
@pytest.mark.parametrize("after", ["fsync", "replace"])
def test_the_next_save_removes_what_a_killed_one_left(after, tmp_path):
    recorder = Recorder(2)
    recorder.dumps(tmp_path)
    child = multiprocessing.get_context("fork").Process(
        target=_killed_at, args=(after, recorder, tmp_path)
    )
    child.start(), child.join()
    assert len(list(tmp_path.glob("data-*/"))) > 1
    recorder.loads(tmp_path)
    recorder.dumps(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_stock_save_over_ours_is_not_passed_over(tmp_path):
    filled("plain", 1).dumps(tmp_path)
    stock().dumps(tmp_path)
    with pytest.raises(ValueError, match="two checkpoints.*delete manifest.json"):
        empty("plain").loads(tmp_path)
    os.utime(tmp_path / "storage/storage_metadata.json", (0, 0))  # Earlier releases saved over one.
    (buffer := empty("plain")).loads(tmp_path)
    assert contents(buffer) == contents(filled("plain", 1))


class Touches:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_a_pickle_among_a_samplers_files_does_not_run(tmp_path):
    buffer = make_buffer("ours", 12, sampler=SamplerWithoutReplacement())
    buffer.extend(World(2).rollout(3))
    buffer.dumps(tmp_path / "saved")

    def plant(manifest, data):
        state = TensorDict(buffer.sampler.state_dict()).set(
            "x", NonTensorData(Touches(tmp_path / "ran"))
        )
        state.memmap(data / "sampler")

    forge(tmp_path / "saved", plant)
    with pytest.raises(ValueError, match="has the pickle.*could run any code"):
        buffer.loads(tmp_path / "saved")
    assert not (tmp_path / "ran").exists()


def test_a_stock_members_pickle_does_not_run(tmp_path):
    saved, loaded = [MixedBuffer({"a": stock(steps)}, {"a": 1}) for steps in (3, 5)]
    saved.dumps(tmp_path / "saved")
    payload = pickle.dumps(Touches(tmp_path / "ran"))
    forge(tmp_path / "saved", lambda _, data: (data / "0/prefetch.pkl").write_bytes(payload))
    loaded.loads(tmp_path / "saved")
    assert len(loaded) == 6 and not (tmp_path / "ran").exists()


def pipe(manifest, data):
    (data / "0.bin").unlink()
    os.mkfifo(data / "0.bin")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, _: m["files"].update({"../../marker.txt": [0, 0]}), "leads out"),
        (lambda m, _: m["files"].update({"sampler/../../manifest.json": [0, 0]}), "leads out"),
        (lambda m, _: m["files"].update({"/etc/hostname": [0, 0]}), "leads out"),
        (lambda m, _: m.update(folder="../nowhere"), "leads out"),
        (pipe, "not a plain file"),
        (lambda m, _: m["ring"]["tally"].update(dtype="load"), "incomplete"),
        (lambda m, _: m["ring"]["tally"].update(shape=[1 << 40]), "does not have the shape"),
        (lambda m, _: m["ring"].update(first=-1, written=5), "counters contradict"),
        (lambda m, _: m["ring"].pop("marks"), "incomplete"),
    ],
)
def test_a_forged_checkpoint_is_refused(change, message, tmp_path):
    filled("plain", 1).dumps(tmp_path / "saved")
    (tmp_path / "marker.txt").touch()
    forge(tmp_path / "saved", change)
    buffer, before = filled("plain", 2), tree(tmp_path)
    with pytest.raises(ValueError, match=message):
        buffer.loads(tmp_path / "saved")
    assert contents(buffer) == contents(filled("plain", 2)) and tree(tmp_path) == before


def as_in_a_hubs_cache(folder, blobs):
    """Makes each file of a folder a link to a file elsewhere."""
    blobs.mkdir()
    for number, file in enumerate([x for x in folder.rglob("*") if x.is_file()]):
        file.symlink_to(file.rename(blobs / str(number)))


def test_a_checkpoint_of_links_opens_and_nothing_is_written_through_them(tmp_path):
    (saved := filled("plain", 1)).dumps(tmp_path / "saved")
    as_in_a_hubs_cache(tmp_path / "saved", tmp_path / "blobs")
    (data,) = (tmp_path / "saved").glob("data-*")
    data.symlink_to(data.rename(tmp_path / "blobs/data"))
    data.with_suffix(".claim").symlink_to(tmp_path / "blobs/absent")
    before = tree(tmp_path / "blobs")
    (loaded := empty("plain")).loads(tmp_path / "saved")
    assert contents(loaded) == contents(saved)
    assert uids(trajectories(TrajectoryBuffer.open(tmp_path / "saved"))) == uids(
        trajectories(saved)
    )
    filled("plain", 2).dumps(tmp_path / "saved")
    loaded.loads(tmp_path / "saved")
    assert contents(loaded) == contents(filled("plain", 2)) and tree(tmp_path / "blobs") == before
    assert len(list((tmp_path / "saved").iterdir())) == 2


def test_a_stock_checkpoint_of_links_loads(tmp_path):
    (saved := stock()).dumps(tmp_path / "saved")
    as_in_a_hubs_cache(tmp_path / "saved", tmp_path / "blobs")
    (loaded := TrajectoryBuffer(12)).loads(tmp_path / "saved")
    assert uids(trajectories(loaded)) == uids(trajectories(saved))


def test_a_save_over_a_damaged_manifest_says_how_to_clear_it(tmp_path):
    (buffer := filled("plain", 1)).dumps(tmp_path)
    os.truncate(tmp_path / "manifest.json", 50)
    with pytest.raises(FileExistsError, match=r"damaged.*delete that file and the data-\*"):
        buffer.dumps(tmp_path)


def test_a_first_save_syncs_the_parent_of_each_folder_that_it_makes(tmp_path, monkeypatch):
    synced, sync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), sync(file)))
    filled("plain", 1).dumps(tmp_path / "runs/first")
    assert {(tmp_path / name).stat().st_ino for name in (".", "runs", "runs/first")} <= synced


def test_a_folder_may_be_reached_through_a_link(tmp_path):
    filled("plain", 1).dumps(tmp_path / "step_100")
    (tmp_path / "latest").symlink_to("step_100")
    (buffer := empty("plain")).loads(tmp_path / "latest")
    assert contents(buffer) == contents(filled("plain", 1))


def test_one_prioritized_step(tmp_path):
    saved, loaded = [TrajectoryBuffer(8, sampler=PrioritizedStepSampler()) for _ in range(2)]
    saved.update_priority(saved.extend(World(1).rollout(1)), 3.0)
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert loaded.state_dict()["ring"]["priorities"]["values"].tolist() == [[pytest.approx(3)]]


def test_an_epoch_with_prefetch_gives_each_step_once_across_a_save(tmp_path):
    saved, loaded = [
        TrajectoryBuffer(12, sampler=SamplerWithoutReplacement(), prefetch=2, batch_size=2)
        for _ in range(2)
    ]
    saved.extend(data := World(2).rollout(6))
    first = [saved.sample(), saved.sample()]
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    for buffer in (saved, loaded, pickle.loads(pickle.dumps(loaded))):
        assert sorted(uids(torch.cat(first + list(buffer)))) == sorted(uids(data.reshape(-1)))


# Mixes


def mix_of(steps, last_capacity=12):
    members = {
        "ours": TrajectoryBuffer(12),
        "stock": stock(steps),
        "last": make_buffer("ours", last_capacity),
    }
    for name in ("ours", "last"):
        members[name].extend(World(2).rollout(steps))
    return MixedBuffer(members, {"ours": 0.5, "stock": 0.25, "last": 0.25})


def lengths(mix):
    return [len(member) for member in mix.buffers.values()]


@pytest.mark.parametrize("how", ["dumps", "state_dict"])
def test_a_mix_with_a_member_that_was_built_otherwise_stays_as_it_was(how, tmp_path):
    saved, mix = mix_of(5, last_capacity=20), mix_of(2)
    saved.dumps(tmp_path)
    with pytest.raises(ValueError, match="capacity is 20"):
        mix.loads(tmp_path) if how == "dumps" else mix.load_state_dict(saved.state_dict())
    assert lengths(mix) == [4, 4, 4]


def test_stock_members_are_taken_back_when_a_later_one_fails(tmp_path):
    saved, mix = [
        MixedBuffer({"a": stock(steps), "b": stock(steps)}, {"a": 0.5, "b": 0.5})
        for steps in (5, 2)
    ]
    saved.dumps(tmp_path)
    forge(tmp_path, lambda _, data: (data / "1/buffer_metadata.json").write_text("{}"))
    with pytest.raises(KeyError):
        mix.loads(tmp_path)
    assert [uids(trajectories(x)) for x in mix.buffers.values()] == [
        uids(trajectories(stock(2)))
    ] * 2


def test_a_mix_whose_state_lacks_a_member(tmp_path):
    state, mix = mix_of(5).state_dict(), mix_of(2)
    state["members"].pop()
    with pytest.raises(ValueError, match="lacks the member 'last'"):
        mix.load_state_dict(state)
    assert lengths(mix) == [4, 4, 4]


def test_a_mix_loads_one_checkpoint_while_others_save(tmp_path):
    mix, stop, faults = mix_of(4), threading.Event(), []
    mix.dumps(tmp_path)

    def keep_saving(saved):
        try:
            while not stop.is_set():
                saved.dumps(tmp_path)
        except Exception as error:
            faults.append(error)

    savers = [threading.Thread(target=keep_saving, args=[mix_of(steps)]) for steps in (2, 3)]
    for saver in savers:
        saver.start()
    try:
        for _ in range(8):
            mix.loads(tmp_path)
            assert lengths(mix) in ([8] * 3, [4] * 3, [6] * 3)
    finally:
        stop.set()
        for saver in savers:
            saver.join()
    assert not faults

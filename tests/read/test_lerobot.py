"""``read.lerobot`` on datasets that LeRobot wrote, against the items that it read from them."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from examples import camera_policy
from tests.datasets import lerobot
from tests.datasets.test_names import lengths
from tests.read.test_readers import CASES
from torchrl_traj import (
    MixedBuffer,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    episode_table,
    read,
    statistics,
)
from torchrl_traj.read.video import frames_at

av = pytest.importorskip("av")
parquet = pytest.importorskip("pyarrow.parquet")
TOP, WRIST, SIDE = CAMERAS = [f"observation.images.{x}" for x in ("top", "wrist", "side")]
OFFSETS = [-1, 0, 2]


@pytest.fixture(params=["lerobot_v2_1", "lerobot_v3"])
def root(request, tmp_path):
    return shutil.copytree(CASES / request.param, tmp_path / request.param)


def answers(root):
    return np.load(CASES / f"{root.name}.npz")


def buffer_of(root, offsets=OFFSETS, names=None, **options):
    robot = read.lerobot(root)
    cameras = robot.cameras(names, offsets)
    return TrajectoryBuffer.from_episodes(robot, next_keys=(), transform=cameras, **options)


def check_frames(batch, root, place=slice(None)):
    expected = answers(root)
    for name in CAMERAS:
        frames = expected[name][batch["dataset_index"].cpu().numpy()][..., place, :, :, :]
        assert batch[name].dtype is torch.uint8 and batch[name].shape == frames.shape
        # Releases of FFmpeg may round colours differently.
        assert np.abs(batch[name].cpu().numpy() - frames.astype(int)).max() <= 2 * (name != SIDE)


def edit_info(root, **changes):
    file = root / "meta/info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_every_item_equals_lerobots_own(root):
    buffer, expected = buffer_of(root), answers(root)
    batch = buffer.dataset()[range(22)]
    assert lengths(buffer) == [5, 7, 2, 3, 5]
    check_frames(batch, root)
    keys = {"index": "dataset_index", "next.reward": ("next", "reward")}
    for name in expected.keys() - {"about", *CAMERAS}:
        found = batch.get(keys.get(name, name)).tolist()
        found = np.array(found).reshape(expected[name].shape)
        assert np.array_equal(found, expected[name]), name
    check_frames(buffer_of(root, offsets=None).sample(9), root, place=1)


def test_the_newest_fixture_has_several_tables_and_videos_that_episodes_share():
    root = CASES / "lerobot_v3"
    for folder in ("data", f"videos/{TOP}", f"videos/{WRIST}"):
        assert 1 < len(list((root / folder).glob("*/*"))) < 5


def test_the_first_release_of_version_3():
    batch = buffer_of(lerobot.FOLDER, [-1, 0]).dataset()[range(47)]
    assert list(batch["task"]) == lerobot.ANSWERS["task"]
    bright = (batch[TOP][:, :, 0] > 128).float()
    top = bright.sum(3) @ torch.arange(64.0) / bright.sum((2, 3)) - 7.5
    t = (batch["frame_index"].unsqueeze(1) + torch.tensor([-1, 0])).clamp(min=0)
    assert (top / 2).round().tolist() == t.tolist()


def test_padded_slices_of_a_wrapped_ring(root, backend_device):
    robot, sampler = read.lerobot(root), TrajectorySliceSampler(4, pad=True)
    cameras = robot.cameras(offsets=OFFSETS)
    buffer = TrajectoryBuffer(30, sampler=sampler, transform=cameras, device=backend_device)
    for _ in range(2):
        buffer.add_episodes(robot, next_keys=())
    batch = buffer.sample(64)
    mask = batch["collector", "mask"]
    check_frames(batch[mask], root)
    assert not mask.all() and not batch[TOP][~mask].any()


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_decode_after_their_parent_has(root, start):
    dataset = buffer_of(root).dataset()
    dataset[0]
    options = {"shuffle": True, "num_workers": 2, "multiprocessing_context": start}
    batch = torch.cat(list(DataLoader(dataset, 4, collate_fn=dataset.collate, **options)))
    assert len(batch) == 22
    check_frames(batch, root)


def test_no_file_stays_open(root):
    buffer = buffer_of(root)
    buffer.sample(32)
    names = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    assert not [name for name in names if str(root) in name]


def test_statistics_of_a_camera_and_a_table_of_first_states(root):
    buffer = buffer_of(root, offsets=None, names=SIDE)
    mean = statistics(buffer, SIDE)[SIDE, "mean"]
    assert np.allclose(mean, answers(root)[SIDE][:, 1].mean(0))
    assert episode_table(buffer, "episode_index")["episode_index"].tolist() == [0, 1, 2, 3, 4]


def test_a_folder_of_symbolic_links_as_in_a_hubs_cache(root):
    for number, file in enumerate([x for x in root.rglob("*") if x.is_file()]):
        file.symlink_to(file.rename(root.parent / str(number)))
    check_frames(buffer_of(root).sample(8), root)


@pytest.mark.parametrize("pattern", ["data/*/*", f"videos/**/{WRIST}/**/*.mp4", "meta/tasks.*"])
def test_a_damaged_or_missing_file_is_named(root, pattern):
    file = max(root.glob(pattern))
    file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(ValueError, match=f"{file} cannot be read"):
        buffer_of(root).dataset()[range(22)]
    file.unlink()
    with pytest.raises(FileNotFoundError, match=str(file)):
        buffer_of(root)


def test_the_tables_load_without_the_videos(root):
    shutil.rmtree(root / "videos")
    assert len(buffer_of(root, names=[SIDE])) == 22


def test_a_table_that_lacks_a_row_is_named(root):
    file = min(root.glob("data/*/*"))
    parquet.write_table(parquet.read_table(file).slice(1), file)
    with pytest.raises(ValueError, match="parquet cannot be read. .* rows are episode 0"):
        list(read.lerobot(root))


def test_a_frame_beyond_its_video_is_an_error_and_ends_no_epoch(root):
    first, *_, last = sorted(root.glob(f"videos/**/{TOP}/**/*.mp4"), key=lambda x: x.stat().st_size)
    shutil.copy(first, last)
    dataset = buffer_of(root).dataset()
    with pytest.raises(ValueError, match=f"{last} cannot be read. It has no frame at"):
        list(DataLoader(dataset, 2, collate_fn=dataset.collate))


@pytest.mark.parametrize("change", [{"codebase_version": "v1.6"}, {"storage_format": "lance"}])
def test_an_unknown_version_is_named(root, change):
    edit_info(root, **change)
    with pytest.raises(
        ValueError, match=f"info.json cannot be read.*{next(iter(change.values()))}"
    ):
        read.lerobot(root)


@pytest.mark.parametrize("field", ["data_path", "video_path"])
@pytest.mark.parametrize("absolute", [False, True])
def test_the_metadata_leads_nowhere_outside_the_folder(root, field, absolute):
    copy = shutil.copytree(root, root.parent / "other")
    template = json.loads((root / "meta/info.json").read_text())[field]
    edit_info(root, **{field: f"{copy if absolute else '../other'}/{template}"})
    with pytest.raises(ValueError, match="outside that folder"):
        buffer_of(root)


def test_bad_arguments_and_a_frame_that_the_dataset_lacks(root):
    robot = read.lerobot(root)
    with pytest.raises(KeyError, match="observation.images.wrist"):
        robot.cameras("wrist")
    with pytest.raises(TypeError, match="integer"):
        robot.cameras(offsets=[-0.1, 0])
    step = TrajectoryBuffer.from_episodes(robot, next_keys=()).dataset()[[4]]
    step["frame_index"] += 1
    with pytest.raises(ValueError, match="no frame 5 of an episode 0"):
        robot.cameras()(step)


def with_other_actions(root):
    """A second dataset with the same episode numbers and lengths, as simulated ones often have."""
    import pyarrow

    other = shutil.copytree(root, root.with_name("other"))
    for file in other.glob("data/*/*"):
        table = parquet.read_table(file)
        actions = pyarrow.array(table["action"].to_pylist()[::-1], table["action"].type)
        column = table.column_names.index("action")
        parquet.write_table(table.set_column(column, "action", actions), file)
    return other


def test_the_cameras_refuse_the_steps_of_another_dataset(root):
    robot, other = read.lerobot(root), read.lerobot(with_other_actions(root))
    both = TrajectoryBuffer.from_episodes([*robot, *other], next_keys=(), transform=robot.cameras())
    assert both.dataset()[range(22)][TOP].shape[0] == 22
    with pytest.raises(ValueError, match="another dataset.*MixedBuffer"):
        both.dataset()[[0, 22]]


def test_a_mix_decodes_each_member_with_its_own_cameras(root):
    members = {"one": buffer_of(root), "other": buffer_of(with_other_actions(root))}
    batch = MixedBuffer(members, {"one": 0.5, "other": 0.5}).sample(16)
    assert len(batch["dataset_checksum"].unique()) == 2
    check_frames(batch, root)


def test_saved_steps_find_their_frames_after_the_dataset_has_moved(root, tmp_path):
    TrajectoryBuffer.from_episodes(read.lerobot(root), next_keys=()).dumps(tmp_path / "steps")
    cameras = read.lerobot(root.rename(tmp_path / "moved")).cameras(offsets=OFFSETS)
    check_frames(TrajectoryBuffer.open(tmp_path / "steps", transform=cameras).sample(9), root)


def test_records_in_a_column_become_json(root):
    import pyarrow

    for file in root.glob("data/*/*"):
        table = parquet.read_table(file)
        events = [[{"role": "user"}] * (t % 2) for t in table["frame_index"].to_pylist()]
        kind = pyarrow.list_(pyarrow.struct({"role": pyarrow.string()}))
        parquet.write_table(table.append_column("events", pyarrow.array(events, kind)), file)
    assert list(buffer_of(root).dataset()[[0, 1]]["events"]) == ["[]", '[{"role": "user"}]']


@pytest.mark.parametrize(
    ("codec", "options"),
    [("libx264", {"g": "12", "bf": "3"}), ("libx264", {"x264-params": "open-gop=1:keyint=8"})],
)
def test_any_frames_of_a_video_with_few_key_frames(tmp_path, codec, options):
    with av.open(tmp_path / "video.mp4", "w") as container:
        stream = container.add_stream(codec, 30, options, width=16, height=16)
        for t in range(40):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.full((16, 16, 3), 6 * t, "u1")))
            )
        container.mux(stream.encode())
    with av.open(tmp_path / "video.mp4") as container:
        expected = np.stack([x.to_ndarray(format="rgb24") for x in container.decode(video=0)])
    for wanted in [*[[t] for t in range(40)], [3, 4, 6, 20, 21, 39]]:
        found = frames_at(tmp_path / "video.mp4", [t / 30 for t in wanted], 1 / 60)
        assert np.array_equal(found, expected[wanted])


def test_the_example_trains_on_a_folder(root):
    arguments = ["--lerobot", str(root), "--workers", "0", "--epochs"]
    untrained, trained = [camera_policy.run([*arguments, n])[0] for n in ("0", "30")]
    assert trained < untrained

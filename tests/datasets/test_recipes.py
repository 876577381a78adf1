"""The manual's lines that load other projects' files, and that decode a camera."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader

from tests.datasets import lerobot
from tests.datasets.test_conventions import EPISODES, check_clean, d4rl, joined, lengths, td_mpc2
from tests.test_docs import ROOT, blocks
from torchrl_traj import TrajectoryBuffer

from_episodes = TrajectoryBuffer.from_episodes


@pytest.fixture
def manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks(ROOT / "docs/datasets.md", "python"):
        exec(code, names)
    return names


def test_workers_decode_lerobot_s_camera(manual):
    (video,) = lerobot.FOLDER.rglob("*.mp4")
    dataset = manual["with_camera"](lerobot.FOLDER, video, fps=10).dataset()
    options = {"shuffle": True, "num_workers": 2, "multiprocessing_context": "fork"}
    batch = torch.cat(list(DataLoader(dataset, 16, collate_fn=dataset.collate, **options)))
    bright = (batch["images"][..., 0] > 128).float()
    top, left = [
        bright.sum(axis) @ torch.arange(64.0) / bright.sum((2, 3)) - 7.5 for axis in (3, 2)
    ]
    t = (batch["frame_index"].unsqueeze(1) + torch.tensor([-1, 0])).clamp(min=0)
    assert len(batch) == 47 and (top / 2).round().tolist() == t.tolist()  # The codec blurs.
    assert ((left / 8).round() == batch["episode_index"].unsqueeze(1)).all()


def test_files_of_d4rl_and_robomimic(manual):
    with pytest.importorskip("h5py").File("d4rl.hdf5", "w") as file:
        file.update(joined([d4rl(*episode) for episode in EPISODES]))
    check_clean(from_episodes(manual["from_d4rl"]("d4rl.hdf5")))
    with pytest.importorskip("h5py").File("robomimic.hdf5", "w") as file:
        for n in range(12):
            demo, x = file.create_group(f"data/demo_{n}"), np.arange(n + 2.0)
            demo.update({"obs/eef": x, "next_obs/eef": x + 1, "actions": x, "dones": x > 0})
    assert lengths(from_episodes(manual["from_robomimic"]("robomimic.hdf5"))) == list(range(2, 14))


def test_files_of_td_mpc2_and_stable_baselines(manual):
    torch.save(TensorDict(joined([td_mpc2(*episode) for episode in EPISODES]), [10]), "chunk.pt")
    check_clean(from_episodes(manual["from_td_mpc2"]("chunk.pt")))
    np.savez("expert.npz", obs=np.ones(3), actions=np.ones(3), episode_starts=[True, False, True])
    assert lengths(from_episodes(manual["from_stable_baselines"]("expert.npz"), next_keys=())) == [
        2,
        1,
    ]


def test_normalizing_stays_finite_where_a_component_never_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = blocks(ROOT / "docs/datasets.md", "python")[0], {}
    exec(code.replace("np.random.randn(n, 7)", "np.ones((n, 7))"), names)
    assert not names["inputs"].any()

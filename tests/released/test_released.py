"""What the releases saved still opens, whole, and their calls still work."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch

from tests.released import fourth_release, scenarios, second_release, third_release
from tests.world import World, identity_critic
from torchrl_traj import Recorder

# By the name of each saved buffer: the module that made it, and its folder.
RELEASES = {
    name: (release, folder)
    for release, folder in (
        (scenarios, "."),
        (second_release, "second"),
        (third_release, "third"),
        (fourth_release, "fourth"),
    )
    for name in release.BUFFERS
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version_1")
    shutil.unpack_archive(Path(__file__).with_name("version_1.zip"), folder)
    shutil.unpack_archive(Path(__file__).with_name("second_release.zip"), folder / "second")
    shutil.unpack_archive(Path(__file__).with_name("third_release.zip"), folder / "third")
    shutil.unpack_archive(Path(__file__).with_name("fourth_release.zip"), folder / "fourth")
    return folder


def assert_as_then(now, file):
    """A batch may have gained entries since, but has lost or changed none.

    Serials now count from a number that tells the buffer, so only their differences are the same.
    """
    *then, last = torch.load(file)
    assert now[-1] == last
    for found, wanted in zip(now[:-1], then, strict=True):
        if "index_serial" in wanted:
            serials = found["index_serial"]
            found = found | {"index_serial": serials - serials.min() + wanted["index_serial"].min()}
        torch.testing.assert_close({key: found[key] for key in wanted}, wanted, equal_nan=True)


@pytest.mark.parametrize("name", RELEASES)
@pytest.mark.parametrize("form", ["dumps", "state_dict", "pickle"])
def test_buffers(name, form, saved, monkeypatch):
    # Those releases served unscored steps, and the batches that they saw next are compared.
    monkeypatch.setattr("torchrl_traj.samplers.base.RingSampler._ranks", True)
    monkeypatch.setattr("torchrl_traj.buffer.batches.drawable_steps", lambda *_, **__: None)
    release, folder = RELEASES[name]
    saved = saved / folder
    buffer, file = release.empty_buffer(name, seed=9), saved / name / form
    if form == "dumps":
        buffer.loads(file)
    elif form == "state_dict":
        buffer.load_state_dict(torch.load(file, weights_only=not name.startswith(("stock", "mix"))))
    else:
        buffer = pickle.loads(file.read_bytes())
    assert_as_then(release.observe(name, buffer), saved / name / "seen")


def test_the_other_parts(saved):
    parts = pickle.loads((saved / "parts.pickle").read_bytes())
    again = pickle.loads(pickle.dumps(parts))
    for loaded in (parts, again):
        assert_as_then(scenarios.observe_parts(loaded), saved / "parts.seen")


def test_a_recorder(saved):
    first, second = Recorder(2), Recorder(2)
    first.loads(saved / "recorder")
    second.load_state_dict(torch.load(saved / "recorder.state_dict"))
    for recorder in (first, second):
        data = scenarios.record(recorder, 3.0).to_tensordict()
        assert data["observation"].tolist() == [[1, 2, 3], [-1, -2, -3]]
        assert data["collector", "traj_ids"].tolist() == [[0, 0, 2], [1, 1, 1]]


def test_a_loader_of_slices(saved):
    loader = pickle.loads((saved / "second/loader.pickle").read_bytes())
    assert_as_then([dict(x.items(True, True)) for x in loader] + [0], saved / "second/loader.seen")


def test_a_subset_keeps_its_episodes(saved):
    subset = pickle.loads((saved / "third/subset.pickle").read_bytes())
    assert third_release.observe_subset(subset) == torch.load(saved / "third/subset.seen")


def test_a_collector_goes_on_in_new_episodes(saved):
    first, resumed = next(iter(fourth_release.collector())), fourth_release.collector()
    resumed.load_state_dict(torch.load(saved / "fourth/collector.state_dict"))
    rollout = next(iter(resumed))
    assert resumed.state_dict()["frames"] == 16 and rollout["collector", "traj_ids"].min() == 2
    assert not torch.isin(rollout["observation"], first["observation"]).any()


def test_an_estimator(saved):
    estimator, data = pickle.loads((saved / "fourth/gae.pickle").read_bytes()), World(2).rollout(5)
    estimator.value_network = identity_critic()
    assert torch.equal(estimator(data)["state_value"], data["observation"])

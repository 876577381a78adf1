"""What users of the first release could have saved, and how each thing is then used.

``version_1.zip`` was written by that release, with ``python -m tests.released.scenarios``, together
with what ``observe`` saw there. Never regenerate it: a later release adds an archive of its own.
"""

import copy
import inspect
import io
import json
import pickle
import shutil
import tempfile
from pathlib import Path

import torch
from tensordict.nn import TensorDictModule
from torchrl.data import RandomSampler, SamplerWithoutReplacement
from torchrl.envs import Compose, RewardScaling

import torchrl_traj
import torchrl_traj.gym
from tests.counting import Counting
from tests.world import World, identity_critic, make_buffer, seeded
from torchrl_traj import (
    GAETransform,
    HistoryWindows,
    Keys,
    NStep,
    Recorder,
    ReturnsTransform,
    RhoTransform,
    StepSampler,
    TopKAdvantageSampler,
    TrajectorySliceSampler,
    VTraceTransform,
    Window,
    refresh,
    trajectories,
)

KEYS = Keys(reward="cost", advantage=("scores", "A"), mask="valid")
STREAMS = {"observation": 3, "action": Window(2, offset=1, out_key="moves")}
FRAMES = {"history": HistoryWindows(STREAMS, pad="repeat"), "store_once": ["observation"]}
# name: the kind of buffer, and a function that gives its options.
BUFFERS = {
    "steps": ("ours", lambda: {}),
    "epochs": ("ours", lambda: {"sampler": StepSampler(False), "max_rollouts": 3}),
    "topk": ("ours", lambda: {"sampler": TopKAdvantageSampler(11, unscored="skip"), **FRAMES}),
    "slices": ("ours", lambda: {"sampler": TrajectorySliceSampler(2, burn_in=1, pad=True)}),
    "n_step": ("ours", lambda: {"n_step": NStep(3, 0.5, "drop"), "max_rollouts": 2, **FRAMES}),
    "keys": ("ours", lambda: {"keys": KEYS, "sampler": StepSampler(False, keys=KEYS)}),
    "memmap": ("ours", lambda: {"memmap": True, "sampler": RandomSampler(), **FRAMES}),
    "torchrl_sampler": ("ours", lambda: {"sampler": SamplerWithoutReplacement()}),
    "transform": ("ours", lambda: {"transform": RewardScaling(1.0, 2.0, [("next", "reward")])}),
    "stock_topk": ("tensordict", lambda: {"sampler": TopKAdvantageSampler(9, unscored="skip")}),
    "stock_slices": ("plain", lambda: {"sampler": TrajectorySliceSampler(2)}),
}
LINKED = {"continues": True}  # as writes then were by default
IN_EPOCHS = ("epochs", "topk", "keys", "torchrl_sampler", "stock_topk")


def empty_buffer(name, seed):
    kind, options = BUFFERS[name]
    return make_buffer(kind, 24, batch_size=4, generator=seeded(seed), **options())


def rollouts(name):
    world = World(2, seed=5, padding=0.1)
    for steps in (6, 5, 4, 2, 3):
        data = world.rollout(steps)
        if name == "keys":
            data.rename_key_(("next", "reward"), ("next", "cost"))
            data.set("valid", data.pop("collector")["mask"])
        yield data


def in_mid_run(name):
    """Wrapped, cut, partly unscored, and with an epoch half served."""
    buffer, data = empty_buffer(name, 0), list(rollouts(name))
    buffer.extend(data[0])
    buffer.extend(data[1])
    buffer.extend(data[2], **({"continues": False} if BUFFERS[name][0] == "ours" else {}))
    refresh(buffer, critic=identity_critic(), transform=GAETransform(0.5, 1.0))
    buffer.extend(data[3])
    buffer.sample()
    return buffer


def observe(name, buffer):
    """All that it holds, the rest of its epoch, and what it makes of one more write."""
    seen = [trajectories(buffer), *(buffer if name in IN_EPOCHS else [])]
    buffer.extend(list(rollouts(name))[-1], **LINKED if BUFFERS[name][0] == "ours" else {})
    seen += [trajectories(buffer)]
    if BUFFERS[name][0] == "ours":
        transform = GAETransform(0.5, 1.0)
        refresh(buffer, critic=identity_critic(), transform=transform, buffer_transforms=False)
        seen += [buffer[:], *buffer.loader(3, num_rollouts=2, reuse="topk", drop_last=False)]
    return [dict(data.items(True, True)) for data in seen] + [getattr(buffer, "sizes", [])]


def record(recorder, x):
    step = {"observation": [x, -x], "action": [0, 1], "next_observation": [x + 1, -x - 1]}
    recorder.append(**step, reward=[x, 2.0], terminated=[x == 2, False])
    return recorder


def parts():
    """Each is in mid-use, if it has a state."""
    history = HistoryWindows({"observation": 3, "action": 1}, keys=Keys(rho="ratio"))
    stacker, env = history.stacker(1), Counting().append_transform(history.transform())
    stacker.push({"observation": [4.0], "action": [1]})
    env.set_seed(0)
    env.reset()
    loader = in_mid_run("steps").loader(3, reuse="random", unscored="skip")
    assert len(loader) == 1
    scores = [RhoTransform(9.0), ReturnsTransform(0.5, True), VTraceTransform(0.5, 0.9, 2.0, 0.5)]
    return {
        "keys": KEYS,
        "transforms": Compose(*scores, GAETransform(0.5, 0.25, keys=Keys(advantage="A"))),
        "history": history,
        "stacker": stacker,
        "env_transform": env.transform.clone(),
        "n_step": NStep(3, 0.5, "drop", keys=Keys(rho="ratio")),
        "recorder": record(record(Recorder(2, empty_buffer("steps", 0), flush_every=3), 1.0), 2.0),
        "loader": loader,
    }


def observe_parts(saved):
    data = refresh(World(2).rollout(6), critic=identity_critic())
    data["target_log_prob"], data["action_log_prob"] = -data["action"] / 9, -torch.ones(2, 6)
    env = Counting().append_transform(saved["env_transform"])
    env.set_seed(0)
    seen = [
        saved["transforms"](data.clone()),
        saved["history"].build(data),
        saved["stacker"].push({"observation": [5.0], "action": [0]}),
        env.rollout(3, TensorDictModule(lambda: torch.ones(2).long(), [], ["action"])),
        saved["n_step"].build(data),
        trajectories(record(saved["recorder"], 3.0).buffer),
        *saved["loader"],
    ]
    return [dict(data.items(True, True)) for data in seen] + [repr(saved["keys"])]


def signatures():
    """Each public callable's parameters, as [name, kind, default]."""
    found = {}
    for module in (torchrl_traj, torchrl_traj.functional, torchrl_traj.gym):
        for name in set(module.__all__) - {"functional", "read"}:
            thing = found[name] = getattr(module, name)
            if inspect.isclass(thing):
                found[name] = thing.__init__
                for method, function in inspect.getmembers(thing, inspect.isfunction):
                    if method[0] != "_" and function.__module__.startswith("torchrl_traj"):
                        found[f"{name}.{method}"] = function
    return {name: parameters(function) for name, function in sorted(found.items())}


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in listed
    ]


def torch_saved(value):
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def main():
    root = Path(tempfile.mkdtemp())
    for name in BUFFERS:
        (folder := root / name).mkdir()
        buffer = in_mid_run(name)
        buffer.dumps(folder / "dumps")
        (folder / "state_dict").write_bytes(torch_saved(buffer.state_dict()))
        (folder / "pickle").write_bytes(pickle.dumps(buffer))
        (folder / "seen").write_bytes(torch_saved(observe(name, buffer)))
    saved = parts()
    saved["recorder"].dumps(root / "recorder")
    (root / "recorder.state_dict").write_bytes(torch_saved(saved["recorder"].state_dict()))
    (root / "parts.pickle").write_bytes(pickle.dumps(saved))
    (root / "parts.seen").write_bytes(torch_saved(observe_parts(copy.deepcopy(saved))))
    (root / "signatures.json").write_text(json.dumps(signatures()))
    shutil.make_archive("version_1", "zip", root)


if __name__ == "__main__":
    main()

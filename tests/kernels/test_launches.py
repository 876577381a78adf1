"""Each call that a training loop repeats takes few launches on a GPU, and does not wait for it.

docs/performance.md has the same counts. Without a GPU, they are those of Triton's interpreter.
"""

import contextlib
import inspect
from typing import NamedTuple

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules import ProbabilisticActor

import torchrl_traj
from tests.conftest import HAS_GPU
from tests.gym.test_adapters import VecEnv
from tests.gym.test_simulators import IsaacLab
from tests.launches import launches
from tests.world import World, identity_critic, seeded
from torchrl_traj import (
    GAE,
    FutureWindows,
    GAETransform,
    Goal,
    HistoryWindows,
    MixedBuffer,
    NStep,
    PrioritizedStepSampler,
    PrioritizedTrajectorySliceSampler,
    Recorder,
    ReturnsTransform,
    RhoTransform,
    StandardizeTransform,
    StepSampler,
    TopKAdvantageSampler,
    TrajectoryBuffer,
    TrajectorySliceSampler,
    VTrace,
    VTraceTransform,
    functional,
    refresh,
    trajectories,
)
from torchrl_traj.gym import RecordTrajectories, VectorCollector
from torchrl_traj.kernels import backends

HISTORY = HistoryWindows({"observation": 3})
ROWS = 60


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.cuda) if HAS_GPU else "cpu"])
def gpu(request, triton_backend):
    return request.param


class Loop:
    """A wrapped buffer, and the steps that come next."""

    def __init__(self, device, padding=0.0, **options):
        self.device, self.world = device, World(2, ending=0.05, padding=padding)
        self.buffer = TrajectoryBuffer(2 * ROWS, device=device, **options)
        for _ in range(9):
            self.buffer.extend(self.rollout(ROWS // 8 + 1))

    def rollout(self, steps):
        data = self.world.rollout(steps)
        data["goal"], data["advantage"] = data["observation"] + 1, data["next", "reward"].clone()
        return data.to(self.device)

    def step(self):
        return self.rollout(1)[:, 0].contiguous()

    def batch(self):
        batch = self.buffer.sample(8)
        return batch.set("td_error", batch["next", "reward"])


class Case(NamedTuple):
    names: list[str]  # the public calls that it counts
    most: int
    waits: int
    prepare: object  # takes a device, and yields a function for each call to count


CASES = {}


def case(title, names, most, waits=0):
    def register(prepare):
        CASES[title] = Case(names.split(), most, waits, prepare)

    return register


def hindsight(**functions):
    """The user's functions launch nothing, since they are not ours to count."""
    return {"goal": Goal("observation", keep=0.2, future=0.8, **functions)}


def reward(achieved, goal):
    return achieved


def terminated(achieved, goal):
    return torch.empty(len(goal), dtype=torch.bool, device=goal.device)


# The options of a buffer, and the launches of its add, its draw and any update of priorities.
BUFFERS = {
    "steps": (lambda: {}, 3, 3),
    "3-step, with padding": (lambda: {"n_step": NStep(3, 0.9), "padding": 0.1}, 3, 5),
    "3-step stacks": (
        lambda: {"history": HISTORY, "n_step": NStep(3, 0.9), "store_once": ["observation"]},
        5,
        5,
    ),
    "future windows": (lambda: {"future": FutureWindows({"action": 4})}, 3, 3),
    "windows at offsets": (lambda: {"offsets": {"action": [-5, 0, 3]}}, 3, 3),
    "slices": (lambda: {"sampler": TrajectorySliceSampler(4, burn_in=2, pad=True)}, 3, 6),
    "slices by episode": (
        lambda: {"sampler": TrajectorySliceSampler(4, pad=True, uniform_over="episodes")},
        3,
        6,
    ),
    "steps without replacement": (lambda: {"sampler": StepSampler(replacement=False)}, 3, 5),
    "top-K steps": (lambda: {"sampler": TopKAdvantageSampler(16)}, 3, 9),
    "hindsight goals": (lambda: {"goals": hindsight(reward=reward)}, 3, 5),
    "hindsight goals with ends": (
        lambda: {"goals": hindsight(reward=reward, terminated=terminated)},
        3,
        9,
    ),
    "3-step hindsight goals": (
        lambda: {"goals": hindsight(reward=reward), "n_step": NStep(3, 0.9)},
        3,
        23,
    ),
    "prioritized 3-step": (
        lambda: {"sampler": PrioritizedStepSampler(), "n_step": NStep(3, 0.9)},
        3,
        6,
        3,
    ),
    "prioritized stacks": (
        lambda: {"sampler": PrioritizedStepSampler(), "history": HISTORY},
        3,
        8,
        3,
    ),
    "prioritized slices": (
        lambda: {"sampler": PrioritizedTrajectorySliceSampler(4, burn_in=2)},
        3,
        9,
        3,
    ),
}


def counted_calls(options, which):
    """Yields one of a round's three calls, and makes the other two."""

    def prepare(device):
        loop = Loop(device, **options())
        buffer, updates = loop.buffer, hasattr(loop.buffer.sampler, "alpha")
        while True:
            step, batches = loop.step(), []
            calls = {
                "add": lambda step=step: buffer.add(step),
                "sample": lambda batches=batches: batches.append(buffer.sample(8)),
                "update": lambda batches=batches: buffer.update_tensordict_priority(
                    batches[0].set("td_error", batches[0]["next", "reward"])
                ),
            }
            for name, call in list(calls.items())[: 2 + updates]:
                if name == which:
                    yield call
                else:
                    call()

    return prepare


for title, (options, *counts) in BUFFERS.items():
    methods = {"add": "add", "sample": "sample", "update": "update_tensordict_priority"}
    for (which, method), most in zip(methods.items(), counts):
        case(f"{title}: {which}", f"TrajectoryBuffer.{method}", most)(counted_calls(options, which))


def into_out(make):
    def prepare(device):
        buffer, loop = make(device)
        out = buffer.sample(8)
        while True:
            buffer.add(loop.step())
            yield lambda: buffer.sample(out=out)

    return prepare


def alone(options):
    return lambda device: ((loop := Loop(device, **options())).buffer, loop)


# A batch that a goal's functions change is made first. Its copy takes a launch for each dtype.
for title in ("steps", "3-step stacks", "slices", "prioritized 3-step", "hindsight goals"):
    options, _, most, *_ = BUFFERS[title]
    most += 3 * ("goals" in title)
    case(f"{title}: sample(out=)", "TrajectoryBuffer.sample", most)(into_out(alone(options)))
case("goals without functions: sample(out=)", "TrajectoryBuffer.sample", 4)(
    into_out(alone(lambda: {"goals": hindsight()}))
)


@case("a batch of a dataset", "TrajectoryBuffer.dataset", 3)
def _(device):
    dataset = Loop(device, offsets={"action": [-1, 2]}).buffer.dataset()
    while True:
        yield lambda: dataset.__getitems__([5, 0, 7])


@case("extend", "TrajectoryBuffer.extend", 3)
def _(device):
    loop = Loop(device)
    while True:
        data = loop.rollout(5)
        yield lambda data=data: loop.buffer.extend(data)


@case("a write with its own errors", "TrajectoryBuffer.add", 9)
def _(device):
    sampler, world = PrioritizedStepSampler(), World(2)
    buffer = TrajectoryBuffer(8, sampler=sampler, device=device)
    while True:
        step = world.rollout(1)[:, 0].contiguous().set("td_error", torch.ones(2)).to(device)
        yield lambda step=step: buffer.add(step)


@case("update_priority of steps", "TrajectoryBuffer.update_priority", 4)
def _(device):
    loop = Loop(device, sampler=PrioritizedStepSampler())
    while True:
        batch = loop.batch()
        yield lambda batch=batch: loop.buffer.update_priority(batch["index"], batch["td_error"])


@case("update_priority of slices", "TrajectoryBuffer.update_priority", 8)
def _(device):
    loop = Loop(device, sampler=PrioritizedTrajectorySliceSampler(4, burn_in=2))
    while True:
        batch = loop.batch()
        yield lambda batch=batch: loop.buffer.update_priority(batch["index"], batch["td_error"])


@case("write_back", "TrajectoryBuffer.write_back", 24)
def _(device):
    loop = Loop(device, sampler=TrajectorySliceSampler(4, pad=True))
    while True:
        batch = loop.batch()
        yield lambda batch=batch: loop.buffer.write_back(batch, "td_error")


@case("can_sample", "TrajectoryBuffer.can_sample TrajectoryBuffer.stats", 0)
def _(device):
    buffer = Loop(device).buffer
    while True:
        yield lambda: (buffer.can_sample(8), buffer.stats(), len(buffer), buffer.sizes)


def epochs(reuse):
    def prepare(device):
        loop = Loop(device)
        while True:
            loop.buffer.extend(loop.rollout(8))
            yield lambda: list(loop.buffer.loader(num_minibatches=4, reuse=reuse))

    return prepare


for reuse, most in {"none": 11, "random": 11, "topk": 15}.items():
    case(f"an epoch of 4 minibatches: {reuse}", "TrajectoryBuffer.loader", most)(epochs(reuse))


@case("an epoch of 4 minibatches: out=", "TrajectoryBuffer.loader", 11)
def _(device):
    loop = Loop(device)
    loader = loop.buffer.loader(out=loop.buffer.sample(4))
    while True:
        loop.buffer.extend(loop.rollout(8))
        yield lambda: list(loader)


def mix_of(device, **options):
    loops = {"offline": Loop(device, padding=0.1, **options), "online": Loop(device, **options)}
    buffers = {name: loop.buffer for name, loop in loops.items()}
    return MixedBuffer(buffers, dict.fromkeys(buffers, 0.5), writes_to="online"), loops["online"]


@case("a mix: sample", "MixedBuffer.sample", 9)
def _(device):
    mix, _ = mix_of(device, n_step=NStep(3, 0.9))
    while True:
        yield lambda: mix.sample(8)


case("a mix: sample(out=)", "MixedBuffer.sample", 9)(
    into_out(lambda device: mix_of(device, n_step=NStep(3, 0.9)))
)


@case("a mix: add and extend", "MixedBuffer.add MixedBuffer.extend", 6)
def _(device):
    mix, loop = mix_of(device)
    while True:
        step, data = loop.step(), loop.rollout(3)
        yield lambda step=step, data=data: (mix.add(step), mix.extend(data))


@case("a mix: update", "MixedBuffer.update_tensordict_priority", 6)
def _(device):
    mix, _ = mix_of(device, sampler=PrioritizedStepSampler)
    while True:
        batch = mix.sample(8)
        batch["td_error"] = batch["next", "reward"]
        yield lambda batch=batch: mix.update_tensordict_priority(batch)


@case("a mix: write_back", "MixedBuffer.write_back", 48)
def _(device):
    mix, _ = mix_of(device)
    while True:
        batch = mix.sample(8)
        batch["latent"] = batch["next", "reward"]
        yield lambda batch=batch: mix.write_back(batch, "latent")


def scored_rollout(device):
    data = World(2).rollout(8).to(device)
    for key in ("state_value", ("next", "state_value"), "rho", "advantage"):
        data[key] = data["observation"] / 8
    for key in ("action_log_prob", "target_log_prob"):
        data[key] = -data["observation"].squeeze(-1) / 8
    return data


def on_a_rollout(make):
    def prepare(device):
        call = make(device)
        while True:
            data = scored_rollout(device)
            yield lambda data=data: call(data)

    return prepare


def estimator(function):
    def call(data):
        after = data["next"]
        given = {
            "reward": after["reward"],
            "done": after["done"],
            "terminated": after["terminated"],
        }
        given |= dict.fromkeys(["value", "next_value", "q", "rho"], data["rho"])
        given |= {"gamma": 0.9, "lmbda": 0.9, "time_dim": 1}
        names = inspect.signature(function).parameters
        return function(**{name: x for name, x in given.items() if name in names})

    return lambda device: call


def scoring_actor():
    actor = TensorDictModule(torch.nn.Identity(), ["observation"], ["logits"])

    options = {
        "distribution_kwargs": {"scale": 1.0, "validate_args": False},
        "return_log_prob": True,
    }
    return ProbabilisticActor(
        actor, {"loc": "logits"}, distribution_class=torch.distributions.Normal, **options
    )


ON_ROLLOUTS = {
    **{
        f"functional.{x.__name__}": (estimator(x), 1)
        for x in (functional.gae, functional.returns, functional.vtrace, functional.retrace)
    },
    "functional.rho": (lambda _: lambda data: functional.rho(data["rho"], data["rho"]), 3),
    "GAETransform": (lambda _: GAETransform(0.9, 0.9), 1),
    "ReturnsTransform": (lambda _: ReturnsTransform(0.9), 1),
    "VTraceTransform": (lambda _: VTraceTransform(0.9), 1),
    "RhoTransform": (lambda _: RhoTransform(), 3),
    "StandardizeTransform": (lambda _: StandardizeTransform(), 13),
    "GAE": (lambda device: GAE(gamma=0.9, lmbda=0.9, value_network=identity_critic()), 27, 6),
    "VTrace": (
        lambda device: VTrace(
            gamma=0.9, actor_network=scoring_actor(), value_network=identity_critic()
        ),
        44,
        7,
    ),
    "HistoryWindows.build": (lambda _: HISTORY.build, 11),
    "FutureWindows.build": (lambda _: FutureWindows({"action": 4}).build, 11),
    "NStep.build": (lambda _: NStep(3, 0.9).build, 20),
}
for name, (make, *counts) in ON_ROLLOUTS.items():
    case(name, name, *counts)(on_a_rollout(make))


@case("refresh", "refresh", 64, waits=5)
def _(device):
    loop, transform = Loop(device), GAETransform(0.9, 0.9)
    while True:
        loop.buffer.extend(loop.rollout(8))
        yield lambda: refresh(loop.buffer, critic=identity_critic(), transform=transform)


@case("a stacker's push", "HistoryWindows.stacker", 6)
def _(device):
    stacker, frame = HISTORY.stacker(2), torch.ones(2, 1, device=device)
    ended = torch.ones(2, dtype=torch.bool, device=device)
    while True:
        yield lambda: (stacker.reset(ended), stacker.push({"observation": frame}))


@case("a recorder's step", "Recorder.append Recorder.flush", 30)
def _(device):
    recorder = Recorder(2, TrajectoryBuffer(8, device=device))
    x, ended = torch.ones(2, device=device), torch.zeros(2, dtype=torch.bool, device=device)
    step = {"observation": x, "action": x, "reward": x, "next_observation": x, "terminated": ended}
    while True:
        yield lambda: (recorder.append(**step), recorder.flush())


# One of these launches copies the tally of seams to the host, which only some steps do.
@case("a step recorded from a VecEnv", "", 44)
def _(device):
    envs = RecordTrajectories(
        VecEnv(device), TrajectoryBuffer(8, device=device), missing_final="repeat"
    )
    envs.reset()
    actions = torch.ones(2, 1, device=device)
    while True:
        yield lambda: (envs.step(actions), envs.recorder.flush())


def collecting(make_env):
    def prepare(device):
        policy = TensorDictModule(torch.neg, ["policy"], ["action"])
        options = {"missing_final": "repeat", "track_episodes": True, "info_keys": {"absent": 0.0}}
        rollouts = iter(VectorCollector(make_env(device), policy, frames_per_batch=2, **options))
        while True:
            yield lambda: next(rollouts)

    return prepare


def without_final_observations(device):
    env = IsaacLab(device)
    env.final_key = None
    return env


case("a step collected from a VecEnv", "", 58)(collecting(VecEnv))
case("a step collected with no final observation", "", 50)(collecting(without_final_observations))


# In ``make test``, these two calls stand for the others.
QUICK = "extend", "update_priority of steps"


@pytest.mark.parametrize(
    "title",
    [pytest.param(x, marks=[pytest.mark.slow_without_gpu] * (x not in QUICK)) for x in CASES],
)
def test_a_repeated_call_takes_few_launches(title, gpu):
    _, most, waits, prepare = CASES[title]
    calls = prepare(gpu)
    for _ in range(2):  # The first calls compile, and plan.
        next(calls)()
    for _ in range(2):
        call = next(calls)
        with launches() as counted:
            call()
        found = f"{len(counted.operations)}: {' '.join(counted.operations)}; waits: {counted.waits}"
        assert len(counted.operations) <= most and len(counted.waits) <= waits, found
    if HAS_GPU and not waits:
        call = next(calls)
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")


# Public calls that a loop does not make at each step, or that launch nothing of their own.
NOT_REPEATED = """
    describe plot episode_table statistics episodes trajectories Goal Keys Window
    GroupAdvantageTransform
    StepSampler TopKAdvantageSampler TrajectorySliceSampler TrajectorySampler Steps
    PrioritizedStepSampler PrioritizedTrajectorySliceSampler HistoryWindows.transform
    TrajectoryBuffer.add_episodes TrajectoryBuffer.from_episodes TrajectoryBuffer.subset
    TrajectoryBuffer.empty TrajectoryBuffer.copy TrajectoryBuffer.share TrajectoryBuffer.query
    TrajectoryBuffer.export TrajectoryBuffer.as_dataset TrajectoryBuffer.wait_until_sampleable
    TrajectoryBuffer.update_ TrajectoryBuffer.update_if_present
    TrajectoryBuffer.open TrajectoryBuffer.next Recorder.reset Recorder.to_tensordict
"""
SETTING_OR_SAVING = ("set_", "register_", "state_dict", "load", "dumps")


def test_each_public_call_is_counted_or_is_known_not_to_be_repeated():
    public = {f"functional.{name}" for name in functional.__all__}
    for name in set(torchrl_traj.__all__) - {"functional", "read"}:
        thing = getattr(torchrl_traj, name)
        methods = [
            method
            for method, value in (vars(thing).items() if inspect.isclass(thing) else ())
            if callable(getattr(thing, method)) and not isinstance(value, type)
            if method == "loader" or not method.startswith(("_", "forward", *SETTING_OR_SAVING))
        ]
        is_part = (
            name.endswith(("Sampler", "Steps"))
            or issubclass(type(thing), type)
            and issubclass(thing, torch.nn.Module)
        )
        public |= {name} if is_part or not methods else {f"{name}.{x}" for x in methods}
    counted = {name for found in CASES.values() for name in found.names}
    assert public == counted | set(NOT_REPEATED.split())


@pytest.mark.slow_without_gpu
@pytest.mark.parametrize(
    "rows", [40, 5000, 70_000], ids=lambda rows: f"{rows}-triton-cpu"
)  # emulated too
def test_a_prioritized_draw_is_right_and_as_short_at_any_depth_of_the_tree(rows, gpu):
    data = TensorDict(x=torch.arange(2 * rows).view(2, rows), batch_size=[2, rows]).to(gpu)
    data["td_error"] = (data["x"] == 7) * 1.0 + (data["x"] == 2 * rows - 3) * 3.0
    sampler = PrioritizedStepSampler(alpha=1.0, beta=1.0, eps=0.0)
    buffer = TrajectoryBuffer(2 * rows, sampler=sampler, device=gpu, generator=seeded())
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU:  # The interpreter would take minutes to weigh every step.
            patch.setenv("TORCHRL_TRAJ_BACKEND", "numba")
        buffer.extend(data)
        index = buffer.sample(8)["index"]
    buffer._store.ring().table._derived.clear()
    buffer.sample(8)
    buffer.update_priority(index, data["td_error"][index[:, 1], index[:, 0]])
    with launches() as counted:
        batch = buffer.sample(400)
    assert len(counted.operations) <= 6 + HAS_GPU  # The generator's numbers are copied to a GPU.
    weights = dict(zip(batch["x"].tolist(), batch["priority_weight"].tolist()))
    assert weights == pytest.approx({7: 1, 2 * rows - 3: 1 / 3})
    assert 70 < (batch["x"] == 7).sum() < 130


def test_what_a_graph_would_replay_wrongly_is_refused(gpu, monkeypatch):
    loop = Loop(gpu, sampler=PrioritizedStepSampler())
    buffer, batch, step = loop.buffer, loop.batch(), loop.step()
    calls = [
        lambda: buffer.add(step),
        lambda: buffer.sample(8),
        lambda: MixedBuffer({"only": buffer}, {"only": 1}).sample(8),
        lambda: list(buffer.loader(reuse="none")),
        lambda: buffer.update_tensordict_priority(batch),
        lambda: buffer.update_priority(batch["index"], batch["td_error"]),
        lambda: buffer.write_back(batch, "td_error"),
        lambda: buffer.set_at_("goal", 0.0, 0),
        lambda: buffer[0, 0],
        lambda: trajectories(buffer),
        lambda: refresh(buffer, critic=identity_critic()),
    ]
    if not HAS_GPU:
        monkeypatch.setattr(backends, "capturing", lambda device: True)
    for call in calls:
        graph = torch.cuda.graph(torch.cuda.CUDAGraph()) if HAS_GPU else contextlib.nullcontext()
        with pytest.raises(RuntimeError, match="outside the graph"), graph:
            call()


def soft_flag(buffer, device):
    data = World(2).rollout(2)
    data["next", "done"] = torch.full((2, 2, 1), 0.01)
    TrajectoryBuffer(8, device=device).extend(data.to(device))


def large_gamma(buffer, device):
    x, flag = torch.ones(3, device=device), torch.zeros(3, dtype=torch.bool, device=device)
    functional.gae(x, x, x, flag, flag, gamma=99 * x, lmbda=1.0, time_dim=0)


def stray_index(buffer, device):
    buffer.update_priority(torch.tensor([[0, 0], [0, 2]], device=device), torch.ones(2))


def nan_advantage(buffer, device):
    buffer.set_at_("advantage", torch.nan, (0, 0))
    len(buffer.loader(reuse="topk"))


FAULTS = {soft_flag: "0 or 1", large_gamma: "got 99", stray_index: "leaves", nan_advantage: "NaN"}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_the_cpu_refuses_is_refused_on_any_device(fault, device):
    buffer = Loop(device, sampler=PrioritizedStepSampler()).buffer
    with pytest.raises((ValueError, IndexError), match=FAULTS[fault]):
        fault(buffer, device)
        buffer.state_dict()


@pytest.mark.slow_without_gpu
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_is_found_late_is_raised_by_a_save_at_the_latest(fault, gpu, tmp_path):
    buffer = Loop(gpu, sampler=PrioritizedStepSampler()).buffer
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends.AsyncHostCopy, "ready", lambda self: False)
        fault(buffer, gpu)
        buffer.sample(4)
        with pytest.raises((ValueError, IndexError), match=f"{FAULTS[fault]}.*an earlier one"):
            buffer.dumps(tmp_path)
    backends._pending.clear()  # A first write has looked twice.
    assert not list(tmp_path.iterdir()) and buffer.sample(4).shape == (4,)

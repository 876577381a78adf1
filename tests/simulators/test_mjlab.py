"""The real mjlab and rsl_rl. ``make test-simulators`` runs this folder."""

import dataclasses
import functools
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg
from mjlab.utils.noise import UniformNoiseCfg
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from examples import ppo_simulator
from tests.test_docs import blocks
from tests.world import assert_near, assert_same
from torchrl_traj import GAE, TrajectoryBuffer, describe, episode_table, episodes, trajectories
from torchrl_traj.gym import RecordTrajectories, VectorCollector, evaluate

CARTPOLE, GO1 = "Mjlab-Cartpole-Swingup", "Mjlab-Velocity-Flat-Unitree-Go1"
LANES, LIMIT, STEPS = 4, 7, 20
AGES = [0, 2, 4, 5]  # of the lanes' first episodes, so that they end at different steps


def make(auto_reset=False, noise=False, task=CARTPOLE, **options):
    config = dataclasses.replace(load_env_cfg(task), auto_reset=auto_reset, seed=0, **options)
    config.scene.num_envs = LANES
    config.episode_length_s = (LIMIT - 0.5) * config.decimation * config.sim.mujoco.timestep
    for term in config.observations["actor"].terms.values() if noise else ():
        term.noise = UniformNoiseCfg(n_min=-0.1, n_max=0.1)
    return ManagerBasedRlEnv(config, "cpu")


def stagger(env):
    env.episode_length_buf[:] = torch.tensor(AGES)


def act(observation):
    return observation[:, :1].sin()


POLICY = TensorDictModule(act, ["actor"], ["action"])


def by_hand(env, steps=STEPS):
    """The loop that a careful user writes, for either way of resetting."""
    seen, rows = env.reset(seed=1)[0], []
    stagger(env)
    for _ in range(steps):
        seen = TensorDict(seen, [LANES]).clone()
        after, reward, terminated, truncated, _ = env.step(action := act(seen["actor"]))
        after, done = TensorDict(after, [LANES]).clone(), terminated | truncated
        following = after.clone()
        if env.cfg.auto_reset:
            after[done] = seen[done]
        outcome = {"reward": reward, "done": done, "terminated": terminated, "truncated": truncated}
        after.update({name: x.clone().unsqueeze(1) for name, x in outcome.items()})
        rows.append(seen.update({"action": action, "next": after}))
        if done.any() and not env.cfg.auto_reset:
            fresh, _ = env.reset(env_ids=done.nonzero().view(-1))
            following[done] = TensorDict(fresh, [LANES])[done]
        seen = dict(following.items())
    return torch.stack(rows, 1)


def collected(env, wrap=False, **options):
    if wrap:
        env = RslRlVecEnvWrapper(env)
        env.unwrapped.reset(seed=1)
    frames = {"frames_per_batch": LANES * STEPS // 2, "total_frames": LANES * STEPS}
    collector = VectorCollector(env, POLICY, seed=1, **frames, **options)
    stagger(env)
    return list(collector)


@pytest.mark.parametrize("noise", [False, True])
@pytest.mark.parametrize(("auto_reset", "wrap"), [(False, False), (True, False), (True, True)])
def test_rollouts_equal_a_loop_by_hand_bit_for_bit(auto_reset, wrap, noise):
    expected = by_hand(make(auto_reset, noise))
    assert torch.equal(expected["actor"], expected["critic"]) != noise
    options = {"missing_final": "repeat"} if auto_reset else {}
    rollouts = collected(make(auto_reset, noise), wrap, **options)
    found = torch.cat(rollouts, 1)
    assert_same(found.select(*expected.keys(True, True)), expected)
    assert found["next", "truncated"].view(LANES, -1).long().argmax(1).tolist() == [6, 4, 2, 1]
    assert not wrap or torch.equal(found["is_init"][:, 1:], found["next", "done"][:, :-1])
    assert not wrap or not found["is_init"][:, 0].any()

    buffer = TrajectoryBuffer(LANES * STEPS)
    for rollout in rollouts:
        buffer.extend(rollout)
    assert max(map(len, episodes(buffer))) == LIMIT and "warning" not in describe(buffer)


@pytest.mark.parametrize("wrap", [lambda env: env, RslRlVecEnvWrapper])
@pytest.mark.parametrize(
    "use", [RecordTrajectories, functools.partial(VectorCollector, frames_per_batch=LANES)]
)
def test_without_final_observations_the_error_names_both_cures(wrap, use):
    with pytest.raises(ValueError, match='auto_reset = False.*missing_final="repeat"'):
        use(wrap(make(auto_reset=True)))


def test_go1_is_recorded_in_whole_episodes_though_a_reset_redraws_all_noise(backend_device):
    buffer = TrajectoryBuffer(LANES * 16, device=backend_device)
    envs = RecordTrajectories(make(task=GO1), buffer, flush_every=4)
    (observation, _), seen = envs.reset(seed=0), []
    stagger(envs.unwrapped)
    for _ in range(STEPS):
        seen.append(observation["actor"].clone())
        observation, _, terminated, truncated, _ = envs.step(torch.zeros(LANES, 12))
        if (done := terminated | truncated).any():
            observation, _ = envs.reset(options={"reset_mask": done})
    envs.close()
    held = trajectories(buffer).cpu()
    assert torch.equal(held["observation", "actor"], torch.stack(seen, 1)[:, 4:])
    ends = int(held["next", "done"][:, :-1].sum())
    assert len(episode_table(buffer)) == LANES + ends and ends >= 8
    assert "warning" not in describe(buffer)


def test_advantages_equal_rsl_rls_own():
    env = RslRlVecEnvWrapper(make(auto_reset=True))
    settings = dataclasses.asdict(load_rl_cfg(CARTPOLE)) | {"num_steps_per_env": STEPS}
    ppo = MjlabOnPolicyRunner(env, settings, None, "cpu").alg
    critic = TensorDictModule(lambda x: ppo.critic({"critic": x}), ["critic"], ["state_value"])

    def restart():
        env.unwrapped.reset(seed=1)
        stagger(env)

    restart()
    with torch.no_grad():
        observations = env.get_observations()
        for _ in range(STEPS):
            with torch.random.fork_rng([]):  # The simulator's resets draw from the same generator.
                ppo.act(observations)
            observations, *outcome = env.step(act(observations["actor"]))
            ppo.process_env_step(observations, *outcome)
        ppo.compute_returns(observations)
    assert ppo.storage.dones.sum() >= 2 * LANES

    restart()
    collector = VectorCollector(env, POLICY, frames_per_batch=LANES * STEPS, missing_final="repeat")
    gae = GAE(gamma=ppo.gamma, lmbda=ppo.lam, value_network=critic, average_gae=True)
    rollout = gae(next(iter(collector)))
    assert_near(rollout["value_target"], ppo.storage.returns.transpose(0, 1))
    assert_near(rollout["advantage"], ppo.storage.advantages.transpose(0, 1))


@pytest.mark.parametrize("auto_reset", [False, True])
def test_the_log_of_the_episodes_that_ended_is_given_to_each_lane(auto_reset):
    key = ("log", "Episode_Termination/time_out")
    options = {"info_keys": {key: math.nan}, "missing_final": "repeat"}
    after = torch.cat(collected(make(auto_reset), **options), 1)["next"]
    ended = after["done"].sum(0).view(-1).float()
    assert_near(after[key], ended.where(ended > 0, math.nan).expand(LANES, -1))


def test_a_finite_horizon_ends_by_termination_and_needs_no_final_observation():
    after = torch.cat(collected(make(auto_reset=True, is_finite_horizon=True)), 1)["next"]
    assert after["terminated"].any() and not after["truncated"].any()


@pytest.mark.parametrize(("auto_reset", "wrap"), [(False, False), (True, False), (True, True)])
def test_evaluate_gives_whole_episodes_and_leaves_pytorchs_generator_alone(auto_reset, wrap):
    env = make(auto_reset)
    env = RslRlVecEnvWrapper(env) if wrap else env
    stagger(env)
    before = torch.get_rng_state()
    found = evaluate(env, POLICY, episodes=6, seed=0)
    assert found["length"].tolist() == [LIMIT] * 6 and not found["terminated"].any()
    assert wrap or torch.equal(before, torch.get_rng_state())


def test_random_actions():
    rollout = next(iter(VectorCollector(make(), frames_per_batch=LANES * STEPS, seed=0)))
    assert rollout["action"].shape == (LANES, STEPS, 1) and 0.7 < rollout["action"].std() < 1.3


def test_the_example_learns_only_from_its_own_advantages(tmp_path, monkeypatch):
    arguments = ["--envs", "64", "--iterations", "40", "--picture", str(tmp_path / "curve.png")]
    assert ppo_simulator.run(arguments) > 30 and (tmp_path / "curve.png").exists()

    class Shuffling(GAE):
        def forward(self, rollout):
            advantage = super().forward(rollout)["advantage"]
            return rollout.set("advantage", advantage[torch.randperm(len(rollout))])

    monkeypatch.setattr(ppo_simulator, "GAE", Shuffling)
    assert ppo_simulator.run(arguments) < 15


def test_the_example_takes_a_task_whose_critic_sees_more():
    env, settings = make(auto_reset=True, task=GO1), load_rl_cfg(GO1)
    actor, critic = ppo_simulator.make_models(env, settings)
    loss = ppo_simulator.torchrl_loss(actor, critic, settings.algorithm)
    rollout = next(ppo_simulator.train(env, actor, critic, loss, settings))
    assert rollout["actor"].shape[-1] < rollout["critic"].shape[-1]
    assert all(x.isfinite().all() for x in (*actor.parameters(), *critic.parameters()))
    assert_near(critic.module.moments.mean, rollout["critic"].mean((0, 1)), 1e-3)


def test_the_benchmark_runs(tmp_path, pytestconfig):
    script = pytestconfig.rootpath / "benchmarks/simulator.py"
    options = ["--small", "--parts", "times_alone", "--json", tmp_path / "found.json"]
    subprocess.run([sys.executable, script, *options], check=True, capture_output=True)
    targets = json.loads((tmp_path / "found.json").read_text())["targets"]
    assert len(targets) == 2 and np.isfinite([x["measured"] for x in targets]).all()


def test_the_manuals_page_runs(pytestconfig):
    names = {}
    for code in blocks(pytestconfig.rootpath / "docs/rsl_rl.md", "python"):
        exec(code, names)
    assert names["rollout"]["advantage"].isfinite().all()

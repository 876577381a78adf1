"""An environment whose every step can be checked on its own, whichever worker made it."""

import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from tests.world import MASK, identity_critic
from torchrl_traj import GAETransform, HistoryWindows, refresh

HISTORY = HistoryWindows({"observation": 3})


class Counting(EnvBase):
    """Observations count up from a random multiple of 100, plus 1. Episodes last 7 steps."""

    def __init__(self, lanes=2):
        super().__init__(batch_size=[lanes])
        self.observation_spec = Composite(observation=Unbounded((lanes, 1)), shape=[lanes])
        self.action_spec = Categorical(2, (lanes,))
        self.reward_spec = Unbounded((lanes, 1))
        self.generator = torch.Generator()
        self.generator.seed()

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)

    def _reset(self, data):
        base = torch.randint(10_000, (*self.batch_size, 1), generator=self.generator)
        return TensorDict(observation=base * 100.0 + 1, batch_size=self.batch_size)

    def _step(self, data):
        after = data["observation"] + 1
        entries = {"observation": after, "reward": after % 100, "terminated": after % 100 == 8}
        return TensorDict(entries, self.batch_size).set("done", entries["terminated"].clone())


def make_env():
    return Counting().append_transform(HISTORY.transform())


def score(buffer):
    refresh(buffer, critic=identity_critic(), transform=GAETransform(1.0, 0.0))


def check(batch):
    """The windows are whole, and any advantage belongs to this very step."""
    assert batch[MASK].all()
    for part in (batch, batch["next"]):
        expected = part["observation"] + torch.arange(-2, 1)
        count = part["observation"] % 100 + torch.arange(-2, 1)
        assert torch.equal(part["observation_history"].squeeze(-1), expected.where(count > 0, 0))
    assert torch.equal(batch["next", "observation"], batch["observation"] + 1)
    if "advantage" in batch:
        bootstrap = batch["next", "observation"].where(~batch["next", "terminated"], 0)
        expected = batch["next", "reward"] + bootstrap - batch["observation"]
        assert torch.equal(batch["advantage"], expected)

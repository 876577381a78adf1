"""GRPO on a pretrained language model, which learns to use a word from its prompt exactly once.

python examples/grpo_language.py
python examples/grpo_language.py --reuse topk   # a second epoch, over the best of recent episodes
python examples/grpo_language.py --reuse epoch  # a second epoch, over the newest episodes

It needs the language extra, and downloads the model from Hugging Face. A step is one token: the
observation is the token before, and the action is the token itself.
"""

from __future__ import annotations

import argparse
import logging
import random
import re

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from torchrl_traj import GroupAdvantageTransform, Keys, RhoTransform, TrajectoryBuffer, refresh

MODEL = "distilbert/distilgpt2"
PROMPTS, SAMPLES, NEW_TOKENS, KEPT_ROLLOUTS, CLIP = 4, 8, 8, 3, 0.2
KEYS = Keys(skip="is_prompt")
TRAINING_WORDS = [
    "apple",
    "river",
    "horse",
    "table",
    "window",
    "garden",
    "winter",
    "doctor",
    "music",
    "bridge",
    "candle",
    "forest",
    "island",
    "jacket",
    "kitchen",
    "ladder",
    "market",
    "needle",
    "ocean",
    "pencil",
    "queen",
    "rabbit",
    "silver",
    "tiger",
    "umbrella",
    "valley",
    "wagon",
    "yellow",
    "bottle",
    "castle",
    "dragon",
    "engine",
    "flower",
    "guitar",
    "hammer",
    "lemon",
    "mirror",
    "orange",
    "planet",
    "rocket",
]
UNSEEN_WORDS = [
    "basket",
    "cloud",
    "desert",
    "eagle",
    "farmer",
    "honey",
    "kettle",
    "lantern",
    "monkey",
    "pillow",
]


def load_model(name: str = MODEL) -> tuple[nn.Module, PreTrainedTokenizerBase]:
    """It stays in eval mode, since dropout would make the policy that learns another one."""
    return AutoModelForCausalLM.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)


def reward_of(word: str, answer: str) -> float:
    """Repeating the word would be an easy way to cheat, so that gets nothing."""
    return float(re.findall("[a-z]+", answer.lower()).count(word) == 1)


@torch.no_grad()
def sample_group(model: nn.Module, tokenizer: PreTrainedTokenizerBase, word: str) -> TensorDictBase:
    """``[SAMPLES, T]`` episodes for one prompt, with the log-probabilities of their tokens."""
    prompt = tokenizer(f"Use the word {word}:", return_tensors="pt").input_ids.expand(SAMPLES, -1)
    tokens, log_probs = [prompt], [torch.zeros(prompt.shape)]
    cache = None
    for _ in range(NEW_TOKENS):
        output = model(tokens[-1], past_key_values=cache, logits_to_keep=1)
        cache, log_prob = output.past_key_values, output.logits[:, -1].log_softmax(1)
        tokens.append(log_prob.exp().multinomial(1))
        log_probs.append(log_prob.gather(1, tokens[-1]))
    tokens, log_probs = torch.cat(tokens, 1), torch.cat(log_probs, 1)

    shape = SAMPLES, tokens.shape[1] - 1
    reward, done = torch.zeros(*shape, 1), torch.zeros(*shape, 1, dtype=torch.bool)
    answers = tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])
    reward[:, -1, 0], done[:, -1] = torch.tensor([reward_of(word, x) for x in answers]), True
    steps = {
        "token": tokens[:, :-1],
        "action": tokens[:, 1:],
        "action_log_prob": log_probs[:, 1:],
        "is_prompt": (torch.arange(shape[1]) < shape[1] - NEW_TOKENS).expand(shape),
        "next": {"reward": reward, "done": done, "terminated": done},
    }
    return TensorDict(steps, shape).set_non_tensor("group", word)


class LogProb(nn.Module):
    """The log-probability of each action of ``[B, T]`` steps. No logits leave this module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, action: Tensor, is_prompt: Tensor) -> Tensor:
        hidden = self.model.base_model(token).last_hidden_state[~is_prompt]
        logits = self.model.get_output_embeddings()(hidden)
        found = -nn.functional.cross_entropy(logits, action[~is_prompt], reduction="none")
        return found.new_zeros(token.shape).masked_scatter(~is_prompt, found)


def clipped_loss(scorer: LogProb, batch: TensorDictBase, is_replayed: bool) -> Tensor:
    """PPO's objective. A replayed token is weighted by rho, and clipped around its new score."""
    before = batch["target_log_prob" if is_replayed else "action_log_prob"]
    ratio = (scorer(batch["token"], batch["action"], batch["is_prompt"]) - before).exp()
    advantage = batch["advantage"].squeeze(-1)
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    gain = gain * batch["rho"].clamp(max=1) if is_replayed else gain
    return -gain[batch["collector", "mask"]].mean()  # The mask leaves out prompts and padding.


def success(model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> float:
    groups = [sample_group(model, tokenizer, word) for word in UNSEEN_WORDS]
    return sum(x["next", "reward"].sum().item() for x in groups) / (len(groups) * SAMPLES)


def run(arguments: list[str] | None = None) -> tuple[float, float]:
    """Returns the share of right answers for unseen words, before training and after it."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="one with GPT-2's architecture")
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--reuse", choices=["none", "epoch", "topk"], default="none")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    torch.manual_seed(args.seed)
    words = random.Random(args.seed)

    model, tokenizer = load_model(args.model)
    last_block = model.requires_grad_(False).base_model.h[-1].requires_grad_()
    optimizer = torch.optim.Adam(last_block.parameters(), 3e-4)
    scorer = LogProb(model)
    actor = TensorDictModule(scorer, ["token", "action", "is_prompt"], ["target_log_prob"])
    group_advantage = GroupAdvantageTransform(keys=KEYS)
    buffer = TrajectoryBuffer(10_000, max_rollouts=KEPT_ROLLOUTS, keys=KEYS)

    def learn(reuse: str) -> None:
        for batch in buffer.loader(whole_episodes=True, num_minibatches=2, reuse=reuse):
            optimizer.zero_grad()
            clipped_loss(scorer, batch, is_replayed=reuse == "topk").backward()
            nn.utils.clip_grad_norm_(last_block.parameters(), 1.0)
            optimizer.step()

    before = success(model, tokenizer)
    for _ in (bar := trange(args.iterations, unit="rollout")):
        groups = [sample_group(model, tokenizer, x) for x in words.sample(TRAINING_WORDS, PROMPTS)]
        buffer.add_episodes([episode for group in groups for episode in group_advantage(group)])
        if args.reuse == "topk":
            refresh(buffer, actor=actor, transform=RhoTransform(), sequences=True)
        learn("none")
        if args.reuse != "none":
            learn("topk" if args.reuse == "topk" else "none")
        rewards = sum(group["next", "reward"].sum() for group in groups)
        bar.set_postfix_str(f"right {rewards / (PROMPTS * SAMPLES):.2f}", refresh=False)
    return before, success(model, tokenizer)


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    print("right answers for unseen words: {:.2f} before, {:.2f} after".format(*run()))

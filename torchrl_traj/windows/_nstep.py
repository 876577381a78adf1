"""The description of n-step transitions."""

from __future__ import annotations

from functools import partial

from tensordict import TensorDictBase

from torchrl_traj._checks import MOST_STEPS, Checked, one_of, unit, whole
from torchrl_traj.schema import DEFAULT_KEYS, Keys, keys_attribute
from torchrl_traj.timeline import ONE_STEP, Lookahead
from torchrl_traj.windows._build import build


class NStep:
    """n-step transitions, made when steps are read. ``n`` and ``gamma`` may be set at any time.

    From each step it follows links for k <= n steps in all, to an endpoint. The reward becomes the
    discounted sum, every other ``"next"`` entry (flags and windows too) is the endpoint's,
    ``steps_to_next_obs`` is k, shaped like the reward, and ``endpoint_index`` says where the
    endpoint is. TorchRL's losses then bootstrap with ``gamma ** k``, so give them the same gamma.

    Args:
        n: the most steps to take.
        gamma: the discount.
        incomplete: where k < n and the endpoint is not terminated, "shorten" or "drop" the step.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

    Example:
        >>> data = NStep(2, gamma=0.5).build(rollout(lanes=1, steps=3))  # rewards of 1
        >>> data["next", "reward"].flatten(), data["steps_to_next_obs"].flatten()
        (tensor([1.5000, 1.5000, 1.0000]), tensor([2, 2, 1]))
    """

    n = Checked(partial(whole, most=MOST_STEPS))
    gamma = Checked(unit)
    incomplete = Checked(partial(one_of, choices=("shorten", "drop")))
    keys = keys_attribute()

    def __init__(
        self, n: int, gamma: float, incomplete: str = "shorten", *, keys: Keys | None = None
    ) -> None:
        self.n, self.gamma, self.incomplete, self.keys = n, gamma, incomplete, keys

    def build(self, data: TensorDictBase, index: object = None) -> TensorDictBase:
        """The n-step transitions of a ``[B, T]`` rollout, or of ``data[index]``.

        ``endpoint_index`` is the endpoint's time index. Dropped steps have their mask False.
        """
        return build(data, index, self.keys or DEFAULT_KEYS, "NStep.build", (), lookahead(self))

    def __repr__(self) -> str:
        return f"NStep(n={self.n}, gamma={self.gamma}, incomplete={self.incomplete!r})"


def lookahead(n_step: NStep | None) -> Lookahead:
    if n_step is None:
        return ONE_STEP
    return Lookahead(n_step.n, n_step.gamma, drop=n_step.incomplete == "drop")


def horizon(n_step: NStep | None) -> int:
    """How many steps, from itself on, a step needs to be drawn."""
    return n_step.n if n_step is not None and n_step.incomplete == "drop" else 0

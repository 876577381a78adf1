"""The importance ratio of stored actions."""

from __future__ import annotations

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj import functional
from torchrl_traj._checks import nonnegative
from torchrl_traj.kernels import with_rank
from torchrl_traj.schema import Keys, locate, missing, path_of, paths_of, take_apart
from torchrl_traj.transforms._base import Entries, ScoreTransform, trimmed


class RhoTransform(ScoreTransform):
    """Writes ``rho = exp(clamp(target_log_prob - action_log_prob, ±max_log_ratio))``.

    Log-probabilities are summed over action heads, and over trailing axes that the value lacks,
    so rho is the ratio of the joint action that the value belongs to. It is shaped like the value
    where one is present, and is 0 on masked steps. Steps may be in any order.

    Args:
        max_log_ratio: the default keeps rho finite in float32.
        keys: entry names, over those of the buffer or ``refresh`` that runs it.
        time_dim: accepted like the other transforms', and not needed.
        differentiable: whether the result keeps its graph.

    Example:
        >>> data = TensorDict(
        ...     target_log_prob=torch.tensor([[0.5]]).log(),
        ...     action_log_prob=torch.tensor([[0.25]]).log(),
        ...     batch_size=[1, 1],
        ... )
        >>> RhoTransform()(data)["rho"]
        tensor([[2.]])
    """

    _reads = ("target_log_prob", "action_log_prob")
    _writes = ("rho",)

    def __init__(
        self,
        max_log_ratio: float = 80.0,
        *,
        keys: Keys | None = None,
        time_dim: int | None = None,
        differentiable: bool = False,
    ) -> None:
        super().__init__(keys, time_dim, differentiable)
        self.max_log_ratio = nonnegative("max_log_ratio", max_log_ratio)

    def _compute(self, entries: Entries, in_order: bool) -> tuple[Tensor, ...]:
        rank = entries.data.ndim
        value = entries["value"] if entries.has(path_of(entries.keys, "value")) else None
        target, behavior = [_joint(entries, field, value) for field in self._reads]
        if trimmed(target.shape, rank) != trimmed(behavior.shape, rank):
            raise ValueError(
                f"target_log_prob is shaped {list(target.shape)}, but action_log_prob "
                f"{list(behavior.shape)}. Both must be log-probabilities of the same actions."
            )
        rho = functional.rho(
            target.reshape(behavior.shape), behavior, max_log_ratio=self.max_log_ratio
        )
        if value is not None:
            rho = with_rank(rho, value.ndim).expand_as(value).contiguous()
        mask = locate(entries.keys, "mask", entries.has)
        if mask is not None:
            real = entries.at(mask).bool()
            rho = rho.where(with_rank(real.reshape(trimmed(real.shape, rank)), rho.ndim), 0.0)
        return (rho,)


def _joint(entries: Entries, field: str, value: Tensor | None) -> Tensor:
    heads: list[Tensor] = []
    for path in paths_of(entries.keys, field):
        entry = entries.data.get(path, None)
        if entry is None:
            raise missing(field, path)
        inside = take_apart(entry)[0] if isinstance(entry, TensorDictBase) else [()]
        heads += [entries.at(path + rest) for rest in inside]
    if value is None and len(heads) == 1:
        return heads[0]

    rank = entries.data.ndim
    shapes = [trimmed(x.shape, rank) for x in (heads if value is None else [value])]
    kept = min([len(shape) for shape in shapes])
    heads = [x.flatten(kept).sum(-1) if x.ndim > kept else x for x in heads]
    for head in heads:
        if head.shape != shapes[0][: head.ndim] and trimmed(head.shape, rank) != head.shape[:rank]:
            raise ValueError(
                f"{field} has a head shaped {list(head.shape)}, which does not match "
                f"{list(shapes[0])}. Give one log-probability for each value."
            )
    rank = max([head.ndim for head in heads])
    return sum([with_rank(head, rank) for head in heads[1:]], with_rank(heads[0], rank))

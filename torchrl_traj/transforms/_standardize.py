"""Mean 0 and standard deviation 1, without the padding."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from torchrl_traj import compat
from torchrl_traj._checks import finite
from torchrl_traj.kernels import with_rank
from torchrl_traj.schema import (
    Key,
    Keys,
    as_path,
    checked_keys,
    keys_in_force,
    locate,
    path_of,
    show,
)
from torchrl_traj.transforms._base import Entries, trimmed


class StandardizeTransform(Transform):
    """Gives an entry mean 0 and standard deviation 1 over unmasked steps, and 0 elsewhere.

    The result is ``(x - mean) / (std + eps)``, with Bessel's correction. Trailing axes, such as
    agents, count as more steps.

    Args:
        key: the entry. "advantage" follows ``Keys(advantage=...)``.
        keys: entry names, over those of the buffer or ``refresh`` that runs it.

    Example:
        >>> data = TensorDict(advantage=torch.tensor([1.0, 2.0, 3.0, 99.0]), batch_size=[4])
        >>> data["collector", "mask"] = torch.tensor([True, True, True, False])
        >>> StandardizeTransform()(data)["advantage"]
        tensor([-1.,  0.,  1.,  0.])
    """

    def __init__(
        self, key: Key = "advantage", eps: float = 1e-8, *, keys: Keys | None = None
    ) -> None:
        super().__init__()
        self.key, self.eps, self.keys = as_path(key), finite("eps", eps), checked_keys(keys)
        names = keys_in_force(keys)
        self.in_keys, self.out_keys = (
            [self._path(names), path_of(names, "mask")],
            [self._path(names)],
        )

    def _path(self, keys: Keys) -> tuple[str, ...]:
        return path_of(keys, "advantage") if self.key == ("advantage",) else self.key

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Replaces the entry in ``tensordict``, and returns that."""
        entries = Entries(tensordict, keys_in_force(self.keys), differentiable=True)
        path, mask_path = self._path(entries.keys), locate(entries.keys, "mask", entries.has)
        if not entries.has(path):
            raise KeyError(f"The data has no {show(path)} to standardize. Write it first.")
        x, mask = entries.at(path), None
        if mask_path is not None:
            mask = entries.at(mask_path)
            mask = mask.reshape(trimmed(mask.shape, tensordict.ndim))
        compat.set_entries(tensordict, [(path, standardized(x, mask, self.eps))])
        return tensordict

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.forward(next_tensordict)  # TorchRL comes this way on a buffer's write path.


def standardized(
    x: Tensor, mask: Tensor | None, eps: float = 0.0, least_std: float = 0.0
) -> Tensor:
    """Over the numbers of ``x`` that ``mask`` keeps. The others become 0, as does a lone one."""
    dtype = x.dtype if x.is_floating_point() and x.element_size() >= 4 else torch.float32
    # In float32, the mean of large numbers would be rounded, and their squares would overflow.
    x = x.to(dtype if x.device.type == "mps" else torch.float64)  # Apple's GPUs have no float64.
    if mask is None:
        centred, count = x - x.mean(), x.new_full((), x.numel())
    else:
        mask = with_rank(mask.bool(), x.ndim).expand_as(x)
        count = mask.sum()
        centred = (x - x.where(mask, 0.0).sum() / count.clamp(min=1)).where(mask, 0.0)
    std = centred.norm() / (count - 1).clamp(min=1).to(x.dtype).sqrt()
    return (centred / (std + eps).clamp(min=max(least_std, 1e-30))).to(dtype)

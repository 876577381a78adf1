"""Adds windows and n-step returns to a rollout, with the same code that a buffer's reads use."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase

from torchrl_traj import compat
from torchrl_traj.kernels.jobs import ONE_STEP, Draw, Lookahead
from torchrl_traj.keys import ENDPOINT, Keys, Path, path_of, require_end_flags
from torchrl_traj.ring.read import Request
from torchrl_traj.ring.ring import ring_of
from torchrl_traj.ring.windows import OffsetWindow, Stream
from torchrl_traj.store.seams import check_strays
from torchrl_traj.tensors import index_on, require_time_dim


@torch.compiler.disable
def build(
    data: TensorDictBase,
    index: object,
    keys: Keys,
    who: str,
    streams: Sequence[Stream],
    ahead: Lookahead | None = None,
    offset_windows: Sequence[OffsetWindow] = (),
    sums: tuple[Path, ...] = (),
) -> TensorDictBase:
    """Returns a shallow copy of a rollout with the entries that a buffer's read would add.

    Args:
        data: the rollout.
        index: selects the steps to return, or None for all of them.
        keys: the names of the rollout's entries.
        who: the name of the public method, for error messages.
        streams: the history windows to add.
        ahead: the n-step settings, or None to add windows instead.
        offset_windows: the future and offset windows to add.
        sums: the entries, besides the reward, to sum over the n steps.
    """
    ring, steps = ring_of(data, require_time_dim(data, who), keys, streams, offset_windows)
    table, result = ring.table, data.copy()
    if "is_init" not in table.flag_paths:
        require_end_flags(table.flag_paths, keys, who)
    if (ids := table.flag_paths.get("traj_ids")) and ids != path_of(keys, "traj_ids"):
        # There are no trajectory ids, so only ``env_index`` tells the environments apart. Raise if
        # most steps are not linked to the next one although no episode ends there.
        links = ring.links()
        check_strays(int((links.mask & ~links.done & ~links.link)[:-1].sum()), ring.size)
    if index is not None:
        index = index_on(index, torch.device("cpu"))  # A CPU index works for entries on any device.
        result, steps = data[index].copy(), steps[index]  # type: ignore[index]
    if ahead is None:
        request, ahead = Request(tuple(table.rebuilt), checks=bool(streams)), ONE_STEP
    else:
        request = Request(n_step=True, sums=sums, checks=True)
    head = ring.head._replace(horizon=ahead.horizon)
    leaves = ring.plan(request).leaves(head, Draw(steps), ahead) if request.paths != () else {}
    if request.n_step:
        leaves[ENDPOINT] = leaves[ENDPOINT][..., 0].contiguous()
    compat.set_entries(result, leaves.items())
    return result

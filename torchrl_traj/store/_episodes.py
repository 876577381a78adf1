"""Episodes from a dataset, made to fit a store's columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.kernels import plain, with_rank
from torchrl_traj.schema import (
    CUT_KEY,
    END_FLAGS,
    Groups,
    Keys,
    Leaves,
    Path,
    check_fits,
    check_keys,
    flag_paths,
    moved,
    observations,
    path_of,
    require_end_flags,
    time_dim_of,
    under,
)
from torchrl_traj.store._own import OwnStore
from torchrl_traj.store._write import Write, check_first, write_of
from torchrl_traj.timeline import Table, rollout_ring, runs_of


def each_episode(
    episodes: Iterable[TensorDictBase] | TensorDictBase, keys: Keys
) -> Iterator[TensorDictBase | Write]:
    """The given episodes, or the segments of one TensorDict."""
    if not isinstance(episodes, TensorDictBase):
        yield from episodes
        return
    if not episodes.batch_size.numel():
        return
    whole = write_of(episodes, time_dim_of(episodes) or 0, keys)
    grids = {path: whole.grid(path) for path in whole.leaves}
    links = rollout_ring(grids, whole.groups, keys).links()
    for first, length in zip(*[x.tolist() for x in runs_of(links.mask, links.link)]):
        time, lane = divmod(first, whole.lanes)
        leaves = {path: x[time : time + length, lane] for path, x in grids.items()}
        yield Write(leaves, whole.groups, torch.Size([length]), 0)


class Conformer:
    """Gives episodes, laid end to end, their next observations and the store's own flags."""

    def __init__(self, store: OwnStore) -> None:
        columns, self._settings = store.current(), store.settings
        self._keys = store.settings.keys
        self.optional: set[Path] = set()
        self.likes: Leaves = {}  # [0, ...] for each column, once they are known
        if columns is not None and not store.columns_may_change:
            self.likes = {path: columns.table.like(path)[0, :0] for path in columns.table.stored}
            self.optional = set(columns.stale)

    def __call__(self, leaves: Leaves, groups: Groups, lengths: Tensor) -> tuple[Leaves, Tensor]:
        """The steps to store, and how many of them each episode has. Raises if they do not fit."""
        settings, keys = self._settings, self._keys
        rebuilt = [path for stream in settings.streams for path in (stream.out, stream.next_out)]
        rebuilt = under(leaves, rebuilt + [p for x in settings.futures for p in (x.out, x.mask)])
        leaves = {path: x for path, x in leaves.items() if path not in rebuilt}
        if lacking := self._lacking_next(leaves):
            leaves, lengths = _with_next(leaves, groups, keys, lacking, lengths)
        if self.likes:
            leaves = self._with_stored_flags(leaves, lengths)
            given = [path for path in leaves if path != CUT_KEY]
            check_keys(given, self.likes, self.optional)
            for path in given:
                check_fits(path, leaves[path], self.likes[path], 1)
                leaves[path] = leaves[path].to(self.likes[path].dtype)
        else:
            grids = {path: x[None] for path, x in leaves.items()}
            check_first(
                Table(grids, groups, keys, settings.streams, futures=settings.futures), settings
            )
            self.likes = {path: x[:0].clone() for path, x in leaves.items() if path != CUT_KEY}
        return leaves, lengths

    def _lacking_next(self, leaves: Leaves) -> list[Path]:
        """The observations that came without their next ones."""
        lone = [path for path in leaves if path[0] != "next" and ("next", *path) not in leaves]
        seen = [p for p in lone if any(part.startswith(("obs", "pixels")) for part in p)]
        if self.likes:
            twins = [path for path in lone if ("next", *path) in self.likes]
            return twins if set(twins) & set(observations(self.likes, self._keys)) else []
        if observations(leaves, self._keys) and not under(lone, self._settings.store_once):
            return []
        present = [s.source for s in self._settings.streams if not s.offset]
        return list(dict.fromkeys(seen + under(lone, [*self._settings.store_once, *present])))

    def _with_stored_flags(self, leaves: Leaves, lengths: Tensor) -> Leaves:
        """Adds the flags that the store has, and drops those that it can do without."""
        keys, likes, count = self._keys, self.likes, int(lengths.sum())
        device = next(iter(leaves.values())).device
        own, stored = [flag_paths(keys, side.__contains__) for side in (leaves, likes)]
        made: Leaves = {}
        if ends := {field: leaves[own[field]].bool() for field in END_FLAGS if field in own}:
            done, terminated = plain.endings(ends)
            if "done" in stored and not stored.keys() & {"terminated", "truncated"}:
                # A store that has only ``done`` reads it as terminated, so a time limit is a cut.
                done = terminated
            made = dict(
                zip(
                    [path_of(keys, field) for field in END_FLAGS],
                    (done, terminated, done & ~terminated),
                )
            )
        firsts = moved((lengths.cumsum(0) - lengths)[lengths > 0], device)
        starts = torch.zeros(count, dtype=torch.bool, device=device).index_fill_(0, firsts, True)
        made[path_of(keys, "is_init")], made[path_of(keys, "mask")] = starts, starts | True
        made[path_of(keys, "traj_ids")] = -1 - starts.cumsum(0)  # A collector's are not negative.
        made |= {(field,): starts & False for field in END_FLAGS}  # TorchRL's, at the root
        made[("next", *path_of(keys, "is_init"))] = starts & False
        # Inside a whole episode these flags say nothing, so a store that lacks them loses nothing.
        spare = made.keys() - {path_of(keys, "mask")}
        if not stored.keys() & END_FLAGS:
            spare -= {own.get(field) for field in END_FLAGS}
        result = {path: x for path, x in leaves.items() if path in likes or path not in spare}
        if stored.get("done") and not stored.keys() & {"terminated", "truncated"} and len(ends) > 1:
            result.pop(stored["done"], None)
        for path in (made.keys() & likes.keys()) - result.keys() - self.optional:
            x, like = made[path], likes[path]
            x = (
                x.view(count, *like.shape[1:])
                if x[:1].numel() == like.shape[1:].numel()
                else with_rank(x, like.ndim)
            )
            result[path] = x.to(like.dtype).expand(count, *like.shape[1:])
        return result


def _with_next(
    leaves: Leaves, groups: Groups, keys: Keys, lacking: list[Path], lengths: Tensor
) -> tuple[Leaves, Tensor]:
    """Takes each next observation from the following step."""
    ring = rollout_ring({path: x.unsqueeze(1) for path, x in leaves.items()}, groups, keys)
    require_end_flags(ring.table.flag_paths, keys, "A dataset without next observations")
    found, stops = ring.links(), moved(lengths.cumsum(0), ring.device)
    link = found.link.view(-1).index_fill(0, stops - 1, False)
    terminated = found.terminated.view(-1) & found.mask.view(-1)
    kept = link | terminated
    steps = kept.nonzero().view(-1)
    truncated = (link & ~kept.roll(-1))[steps]
    result = {path: plain.rows_of(x, steps) for path, x in leaves.items()}
    result |= {
        ("next", *path): plain.rows_of(leaves[path], steps + link[steps]) for path in lacking
    }
    paths = ring.table.flag_paths
    # The flags may be those of several agents, of which some have ended already.
    done, ended = plain.endings({f: result[paths[f]].bool() for f in END_FLAGS if f in paths})
    done = done | with_rank(truncated, done.ndim)
    like = result[next(paths[f] for f in END_FLAGS if f in paths)]
    for field, flag in zip(END_FLAGS, (done, ended, done & ~ended)):
        sibling = (*paths.get("done", path_of(keys, field))[:-1], field)
        result[paths.get(field, sibling)] = flag.to(like)
    totals = kept.cumsum(0)[stops - 1].cpu()
    return result, totals.diff(prepend=totals.new_zeros(1))

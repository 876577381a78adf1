"""Making a dataset's episodes fit a store's columns: their flags, next entries and last steps."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_traj.datasets.flags import end_flags, implied_end_flags
from torchrl_traj.datasets.forms import EpisodeReader
from torchrl_traj.datasets.names import after_renaming, with_next_groups
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import (
    CUT_KEY,
    END_FLAGS,
    Keys,
    Path,
    flag_paths,
    locate,
    path_of,
    require_end_flags,
    show,
)
from torchrl_traj.observations import NAME_THEM, observations_by_name, observations_with_next
from torchrl_traj.ring.ring import rollout_ring
from torchrl_traj.ring.table import Table
from torchrl_traj.store.checks import Write, check_first, check_texts
from torchrl_traj.store.own import OwnStore
from torchrl_traj.tensors import Groups, Leaves, check_fits, check_keys, moved, texts_of, under


class Conformer:
    """Gives episodes, laid end to end, their next observations and the store's own flags.

    Args:
        next_keys: the entries that get a next one; None chooses them by name.
        cleans: a store without columns gets TorchRL's form: a float32 reward and three bool end
            flags, all ``[T, 1]`` and under "next". Otherwise TensorDicts keep their own form.
    """

    def __init__(self, store: OwnStore, next_keys: Sequence[Path] | None, cleans: bool) -> None:
        columns, self._settings = store.catch_up(), store.settings
        self._keys, self._next_keys = store.settings.keys, next_keys
        streams = {stream.out: stream.source for stream in store.settings.streams}
        self.may_drop_steps = bool(next_keys)
        self._goal_sources = [streams.get(x.source, x.source) for x in store.settings.targets]
        self._optional: set[Path] = set()
        self._texts: list[Path] = []
        self._takes_next_from_steps: list[Path] = []
        self.templates: Leaves = {}  # [0, ...] for each column, once they are known
        self.added: list[Path] = []  # new columns that the episodes lacked, and later writes may
        if columns is not None and not store.columns_may_change:
            self.templates = {
                path: columns.table.like(path)[0, :0] for path in columns.table.stored
            }
            self._optional, self._texts = set(columns.stale), columns.table.texts
        cleans = cleans or next_keys is not None
        self.reader = EpisodeReader(
            self._keys, self._leading(), self.templates, cleans, self._goal_sources
        )

    @property
    def _cleans(self) -> bool:
        return self.reader.cleans

    def _leading(self) -> Sequence[Path] | None:
        """The entries that get a next one, where an episode gives one more than it has steps."""
        if not self.templates or self._next_keys == []:
            return self._next_keys
        outcomes = self._outcomes(self.templates)
        stored = [path[1:] for path in self.templates if path[0] == "next" and path not in outcomes]
        return [*stored, *(self._next_keys or ())]

    def __call__(self, write: Write, lengths: Tensor) -> tuple[Write, Tensor]:
        """The steps to store, and how many of them each episode has. Raises if they do not fit."""
        settings, keys, leaves, groups = self._settings, self._keys, write.leaves, write.groups
        rebuilt = [path for stream in settings.streams for path in (stream.out, stream.next_out)]
        rebuilt = under(leaves, rebuilt + [p for x in settings.spans for p in (x.out, x.mask)])
        leaves = {path: x for path, x in leaves.items() if path not in rebuilt}
        if self._cleans or self.templates:
            leaves |= self._clean_outcomes(leaves)
        leaves |= self._missing_ends(leaves, lengths)
        lacking = self._lacking_next(leaves)
        if lacking:  # Otherwise a final goal would be the state before the last.
            sources = [p for p in self._goal_sources if p in leaves and ("next", *p) not in leaves]
            lacking += [p for p in sources if not self.templates or ("next", *p) in self.templates]
        self._takes_next_from_steps = lacking = list(dict.fromkeys(lacking))
        if lacking:
            may_drop = self._next_keys is not None
            leaves, lengths = _with_next(leaves, groups, keys, lacking, lengths, may_drop)
            groups = with_next_groups(groups, leaves)
        if self.templates:
            leaves = self._fitted(self._with_stored_flags(leaves, lengths), groups)
        else:
            grids = {path: x[None] for path, x in leaves.items()}
            table = Table(grids, groups, keys, settings.streams, spans=settings.spans)
            check_first(table, settings)
            self.templates = {path: x[:0].clone() for path, x in leaves.items() if path != CUT_KEY}
            self._texts = texts_of(groups)
            self.reader.templates, self.reader.next_keys = self.templates, self._leading()
        batch = torch.Size([int(lengths.sum())])
        return write._replace(leaves=leaves, groups=groups, batch=batch), lengths

    def check_last_step(self, leaves: Leaves) -> None:
        """For an episode of the kind that was last conformed: it may lose a step only if asked."""
        if not self._takes_next_from_steps or self._next_keys is not None:
            return
        paths = flag_paths(self._keys, leaves.__contains__)
        ends = {field: leaves[paths[field]][-1].bool() for field in END_FLAGS if field in paths}
        is_padding = "mask" in paths and not leaves[paths["mask"]][-1].any()
        if not is_padding and not (ends and plain.endings(ends)[1].all()):
            raise _last_step_error(self._takes_next_from_steps)

    def _outcomes(self, leaves: Leaves) -> list[Path]:
        """Where the reward and the end flags are."""
        found = [locate(self._keys, f, leaves.__contains__) for f in ("reward", *END_FLAGS)]
        return [path for path in found if path is not None]

    def _clean_outcomes(self, leaves: Leaves) -> Leaves:
        reward, result = locate(self._keys, "reward", leaves.__contains__), {}
        for path in self._outcomes(leaves):
            x = leaves[path].unsqueeze(1) if leaves[path].ndim == 1 else leaves[path]
            stored = self.templates[path].dtype if path in self.templates else torch.float32
            if path != reward:
                result[path] = x.bool()
            else:
                result[path] = x.to(stored) if stored in (torch.float32, torch.float64) else x
        return result

    def _missing_ends(self, leaves: Leaves, lengths: Tensor) -> Leaves:
        """An episode that has no end flags ends as truncated."""
        keys, templates = self._keys, self.templates
        if flag_paths(keys, leaves.__contains__).keys() & END_FLAGS:
            return implied_end_flags(leaves, keys) if self._cleans and not templates else {}
        has_own = any((field,) in leaves for field in END_FLAGS)  # at the root, and left there
        lacks_columns = (
            templates and not flag_paths(keys, templates.__contains__).keys() & END_FLAGS
        )
        if has_own or lacks_columns or not self.reader.knows_ends:
            return {}
        device = next(iter(leaves.values())).device
        done = torch.zeros(int(lengths.sum()), 1, dtype=torch.bool, device=device)
        done.index_fill_(0, moved(lengths.cumsum(0) - 1, device), True)
        ends = end_flags(done, torch.zeros_like(done), keys, templates or leaves)
        if not templates and not self._cleans:
            self.added = list(ends)
        return ends

    def _lacking_next(self, leaves: Leaves) -> list[Path]:
        """The observations that came without their next ones."""
        lone = [path for path in leaves if path[0] != "next" and ("next", *path) not in leaves]
        if self._next_keys is not None:
            next_keys = after_renaming(self._next_keys, leaves)
            for key in next_keys:
                if not under(leaves, [key]):
                    raise KeyError(
                        f"next_keys names {show(key)}, but the episode has only "
                        f"{', '.join(map(show, leaves))}. Name some of those."
                    )
            return under(lone, next_keys)
        keys, seen = self._keys, observations_by_name(lone, self._keys)
        if self.templates:
            observation_pairs = [path for path in lone if ("next", *path) in self.templates]
            return (
                observation_pairs
                if set(observation_pairs) & set(observations_with_next(self.templates, keys))
                else []
            )
        has_next = keys.observation is None and observations_with_next(leaves, keys)
        if has_next and not under(lone, self._settings.store_once):
            return []
        present = [s.source for s in self._settings.streams if not s.offset]
        return list(dict.fromkeys(seen + under(lone, [*self._settings.store_once, *present])))

    def _fitted(self, leaves: Leaves, groups: Groups) -> Leaves:
        """In the shapes and dtypes of the store's columns."""
        given, outcomes = [path for path in leaves if path != CUT_KEY], self._outcomes(leaves)
        check_keys(given, self.templates, self._optional)
        check_texts(given, groups, self._texts)
        for path in given:
            x, like = leaves[path], self.templates[path]
            if path in outcomes and x.shape[1:].numel() == like.shape[1:].numel():
                x = x.reshape(len(x), *like.shape[1:])
            check_fits(path, x, like, 1)
            leaves[path] = x.to(like.dtype)
        return leaves

    def _with_stored_flags(self, leaves: Leaves, lengths: Tensor) -> Leaves:
        """Adds the flags that the store has, and drops those that it can do without."""
        keys, templates, count = self._keys, self.templates, int(lengths.sum())
        device = next(iter(leaves.values())).device
        own, stored = [flag_paths(keys, side.__contains__) for side in (leaves, templates)]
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
        result = {path: x for path, x in leaves.items() if path in templates or path not in spare}
        if stored.get("done") and not stored.keys() & {"terminated", "truncated"} and len(ends) > 1:
            result.pop(stored["done"], None)
        omissible = self._optional - {path_of(keys, field) for field in (*END_FLAGS, "is_init")}
        for path in (made.keys() & templates.keys()) - result.keys() - omissible:
            x, like = made[path], templates[path]
            x = (
                x.view(count, *like.shape[1:])
                if x[:1].numel() == like.shape[1:].numel()
                else with_rank(x, like.ndim)
            )
            result[path] = x.to(like.dtype).expand(count, *like.shape[1:])
        return result


def _with_next(
    leaves: Leaves, groups: Groups, keys: Keys, lacking: list[Path], lengths: Tensor, may_drop: bool
) -> tuple[Leaves, Tensor]:
    """Takes each next observation from the following step, and drops unterminated last steps."""
    ring = rollout_ring({path: x.unsqueeze(1) for path, x in leaves.items()}, groups, keys)
    require_end_flags(ring.table.flag_paths, keys, "A dataset without next observations")
    found, stops = ring.links(), moved(lengths.cumsum(0), ring.device)
    link = found.link.view(-1).index_fill(0, stops - 1, False)
    terminated = found.terminated.view(-1) & found.mask.view(-1)
    kept = link | terminated
    if not may_drop and (found.mask.view(-1) & ~kept).any():
        raise _last_step_error(lacking)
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
    result |= {path: x.to(like) for path, x in end_flags(done, ended, keys, result).items()}
    totals = kept.cumsum(0)[stops - 1].cpu()
    return result, totals.diff(prepend=totals.new_zeros(1))


def _last_step_error(lacking: list[Path]) -> ValueError:
    names = [path[0] if len(path) == 1 else path for path in lacking]
    return ValueError(
        f"Its last step is not terminated, and has no next {show(lacking[0])}. To keep every step, "
        f"with no next entries, pass next_keys=(). To drop such last steps, with their action and "
        f"reward, pass next_keys={names}. Or give the final observation. {NAME_THEM}"
    )

"""Converts a dataset's episodes to the keys, shapes and dtypes of a buffer's columns.

That includes adding missing end flags and next observations, and dropping a last step that has no
next observation. In this file, ``leaves`` maps each key to a ``[steps, ...]`` tensor, the
*outcomes* are the reward and the end flags, and a *template* is an empty tensor with the step shape
and the dtype of one column.
"""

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
from torchrl_traj.observations import (
    OBSERVATION_ADVICE,
    observations_by_name,
    observations_with_next,
)
from torchrl_traj.ring.ring import rollout_ring
from torchrl_traj.ring.table import Table
from torchrl_traj.store.checks import Write, check_first, check_texts
from torchrl_traj.store.own import OwnStore
from torchrl_traj.tensors import Groups, Leaves, check_fits, check_keys, moved, texts_of, under


class Conformer:
    """Converts episodes that are concatenated along time to the form that a store holds.

    If the store has no columns yet, the first episodes decide them.

    Args:
        store: the store that the episodes will be written to.
        next_keys: the entries that get a next entry. With None, the observations do.
        cleans: if True, a store without columns gets TorchRL's standard form, which is a float32
            reward and three bool end flags, all shaped ``[T, 1]`` and under "next". If False,
            TensorDicts keep their own form.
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
        self.templates: Leaves = {}  # This is empty until the columns are known.
        # The end flags that were added as new columns. The episodes lacked them, so later writes
        # may omit them too.
        self.added: list[Path] = []
        if columns is not None and not store.columns_may_change:
            self.templates = {
                path: columns.table.template(path)[0, :0] for path in columns.table.stored
            }
            self._optional, self._texts = set(columns.stale), columns.table.texts
        cleans = cleans or next_keys is not None
        self.reader = EpisodeReader(
            self._keys, self._keys_with_next(), self.templates, cleans, self._goal_sources
        )

    @property
    def _cleans(self) -> bool:
        return self.reader.cleans

    def _keys_with_next(self) -> Sequence[Path] | None:
        """Returns the keys that get a next entry if an episode has an extra row of them.

        None means that every entry with an extra row gets one.
        """
        if not self.templates or self._next_keys == []:
            return self._next_keys
        outcomes = self._outcomes(self.templates)
        stored = [path[1:] for path in self.templates if path[0] == "next" and path not in outcomes]
        return [*stored, *(self._next_keys or ())]

    def __call__(self, write: Write, lengths: Tensor) -> tuple[Write, Tensor]:
        """Returns the steps to store, and the number of steps that each episode keeps.

        ``write`` holds episodes of the given ``lengths``, end to end. Raises if they do not fit the
        store's columns.
        """
        settings, keys, leaves, groups = self._settings, self._keys, write.leaves, write.groups
        rebuilt = [path for stream in settings.streams for path in (stream.out, stream.next_out)]
        rebuilt += [path for x in settings.offset_windows for path in (x.out, x.mask)]
        rebuilt = under(leaves, rebuilt)
        leaves = {path: x for path, x in leaves.items() if path not in rebuilt}
        if self._cleans or self.templates:
            leaves |= self._clean_outcomes(leaves)
        leaves |= self._missing_ends(leaves, lengths)
        lacking = self._lacking_next(leaves)
        # Goal sources get a next entry too. Without one, an episode's final goal would be the state
        # before its last.
        if lacking:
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
            table = Table(
                grids, groups, keys, settings.streams, offset_windows=settings.offset_windows
            )
            check_first(table, settings)
            self.templates = {path: x[:0].clone() for path, x in leaves.items() if path != CUT_KEY}
            self._texts = texts_of(groups)
            self.reader.templates, self.reader.next_keys = self.templates, self._keys_with_next()
        batch = torch.Size([int(lengths.sum())])
        return write._replace(leaves=leaves, groups=groups, batch=batch), lengths

    def check_last_step(self, leaves: Leaves) -> None:
        """Raises if this episode would lose its last step, though the user gave no ``next_keys``.

        The episode must have the same keys as those of the latest call of this object.
        """
        if not self._takes_next_from_steps or self._next_keys is not None:
            return
        paths = flag_paths(self._keys, leaves.__contains__)
        ends = {field: leaves[paths[field]][-1].bool() for field in END_FLAGS if field in paths}
        is_padding = "mask" in paths and not leaves[paths["mask"]][-1].any()
        if not is_padding and not (ends and plain.endings(ends)[1].all()):
            raise _last_step_error(self._takes_next_from_steps)

    def _outcomes(self, leaves: Leaves) -> list[Path]:
        """Returns the keys of the reward and the end flags that ``leaves`` has."""
        found = [locate(self._keys, f, leaves.__contains__) for f in ("reward", *END_FLAGS)]
        return [path for path in found if path is not None]

    def _clean_outcomes(self, leaves: Leaves) -> Leaves:
        """Returns the end flags as bools and the reward as floats, with ``[T]`` made ``[T, 1]``."""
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
        """Returns the end flags to add. An episode without any is truncated at its last step."""
        keys, templates = self._keys, self.templates
        if flag_paths(keys, leaves.__contains__).keys() & END_FLAGS:
            return implied_end_flags(leaves, keys) if self._cleans and not templates else {}
        # These are end flags at the root, which the reader did not move under "next".
        has_own = any((field,) in leaves for field in END_FLAGS)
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
        """Returns the keys that need a next entry and came without one."""
        unpaired = [path for path in leaves if path[0] != "next" and ("next", *path) not in leaves]
        if self._next_keys is not None:
            next_keys = after_renaming(self._next_keys, leaves)
            for key in next_keys:
                if not under(leaves, [key]):
                    raise KeyError(
                        f"next_keys names {show(key)}, but the episode has only "
                        f"{', '.join(map(show, leaves))}. Choose next_keys from those keys."
                    )
            return under(unpaired, next_keys)
        keys, seen = self._keys, observations_by_name(unpaired, self._keys)
        if self.templates:
            observation_pairs = [path for path in unpaired if ("next", *path) in self.templates]
            return (
                observation_pairs
                if set(observation_pairs) & set(observations_with_next(self.templates, keys))
                else []
            )
        has_next = keys.observation is None and observations_with_next(leaves, keys)
        if has_next and not under(unpaired, self._settings.store_once):
            return []
        present = [s.source for s in self._settings.streams if not s.offset]
        return list(dict.fromkeys(seen + under(unpaired, [*self._settings.store_once, *present])))

    def _fitted(self, leaves: Leaves, groups: Groups) -> Leaves:
        """Checks ``leaves`` against the store's columns, and gives them their shapes and dtypes."""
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
        """Adds the flags that only the store has, and drops redundant ones that it lacks."""
        keys, templates, count = self._keys, self.templates, int(lengths.sum())
        device = next(iter(leaves.values())).device
        own, stored = [flag_paths(keys, side.__contains__) for side in (leaves, templates)]
        made: Leaves = {}
        if ends := {field: leaves[own[field]].bool() for field in END_FLAGS if field in own}:
            done, terminated = plain.endings(ends)
            if "done" in stored and not stored.keys() & {"terminated", "truncated"}:
                # A store whose only end flag is ``done`` reads it as terminated. So a time limit
                # must not set it, and is stored as a cut link instead.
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
        # The ids are negative, so that they never equal those of a collector.
        made[path_of(keys, "traj_ids")] = -1 - starts.cumsum(0)
        # TorchRL also keeps end flags at the root, where they are always False.
        made |= {(field,): starts & False for field in END_FLAGS}
        made[("next", *path_of(keys, "is_init"))] = starts & False
        # The episode's boundaries make these flags redundant, so a store without them loses
        # nothing.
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
    """Adds next entries for the keys in ``lacking``, by copying them from the following step.

    A terminated last step repeats its own value. Any other last step has nothing to copy: with
    ``may_drop`` it is dropped and the step before it is truncated, and otherwise it is an error.
    Returns the new leaves and the new length of each episode.
    """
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
    # The step before a dropped one becomes done for every agent. ``terminated`` stays as it is, so
    # that an agent which has already terminated does not become truncated.
    done, ended = plain.endings({f: result[paths[f]].bool() for f in END_FLAGS if f in paths})
    done = done | with_rank(truncated, done.ndim)
    like = result[next(paths[f] for f in END_FLAGS if f in paths)]
    result |= {path: x.to(like) for path, x in end_flags(done, ended, keys, result).items()}
    totals = kept.cumsum(0)[stops - 1].cpu()
    return result, totals.diff(prepend=totals.new_zeros(1))


def _last_step_error(lacking: list[Path]) -> ValueError:
    names = [path[0] if len(path) == 1 else path for path in lacking]
    return ValueError(
        f"The episode's last step is not terminated, and has no next {show(lacking[0])} to "
        "bootstrap from. To keep every step and store no next entries, pass next_keys=(). To drop "
        f"such last steps, with their action and reward, pass next_keys={names}. Or append the "
        f"final observation to {show(lacking[0])}, which then has one more row than the actions. "
        f"{OBSERVATION_ADVICE}"
    )

"""Runs the ``transform`` of a ``refresh`` call, and finds the entries that it wrote.

A transform that rewrites an entry from itself, as reward scaling does, must not be applied to a
step twice. So each rewritten step gets a *fingerprint*, which is a hash of its new value.
Fingerprints are entries of the data, so they follow it into buffers, copies and checkpoints.

In this file, ``fresh`` names the entries that the current call has computed, as opposed to read
from storage.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from torchrl_traj.kernels import plain
from torchrl_traj.keys import (
    BURN_IN_MASK,
    CUT_KEY,
    REWRITTEN,
    SCORE_FIELDS,
    STEPS_TO_NEXT,
    Keys,
    Path,
    as_path,
    flag_paths,
    merged_keys,
    path_of,
    paths_of,
    show,
    using_keys,
)
from torchrl_traj.scoring.source import Source, declared, versions, written_since
from torchrl_traj.store.view import View
from torchrl_traj.tensors import Leaves, differs, moved, take_apart, under
from torchrl_traj.transforms import ScoreTransform, fields_read, fields_written, parts_of


def fingerprint_key(path: Path) -> Path:
    """Returns the key under which the fingerprints of the entry ``path`` are stored."""
    return (REWRITTEN, "_".join(path))


def suspects(
    transform: Transform, work: TensorDictBase, keys: Keys, fresh: Collection[Path]
) -> list[Path]:
    """Returns the entries, except ``fresh`` ones, that the transform may both read and write."""
    parts = [part for part in parts_of(transform) if not isinstance(part, ScoreTransform)]
    if not parts:
        return []
    leaves = take_apart(work)[0]
    reads, writes = [
        set().union(*[declared(p, side) for p in parts]) for side in ("in_keys", "out_keys")
    ]
    found = set(under(leaves, reads)) & set(under(leaves, writes))
    if not all(declared(part, "out_keys") for part in parts):  # A bare function may touch anything.
        scores = {path for field in SCORE_FIELDS for path in paths_of(keys, field)}
        found |= {path for path in leaves if path not in scores and path[0] != REWRITTEN}
    return [path for path in found if path not in fresh and leaves[path].dtype is not torch.bool]


def fingerprints(x: Tensor, batch: torch.Size) -> Tensor:
    """Returns a hash of ``x`` for each step. It is never 0, which means "not rewritten"."""
    rows = x.detach().reshape(batch.numel(), -1).float().contiguous().view(torch.int32)
    weights = torch.arange(1, 2 * rows.shape[1], 2, device=rows.device)
    parts = rows.split(max((1 << 20) // max(rows.shape[1], 1), 1))
    return torch.cat([(part * weights).sum(1) * 2 + 1 for part in parts]).view(batch)


def compounding(path: Path) -> ValueError:
    """Returns the error for a transform that would be applied to ``path`` a second time."""
    name = f"scaled_{path[-1]}"
    return ValueError(
        f"The transform rewrites {show(path)} from itself, and an earlier refresh has already "
        "applied it to these steps, so its effect would compound. Let it write another entry, "
        f"with out_keys=[{(*path[:-1], name)!r}], and give that name to the estimators, as in "
        "Keys(reward=...). Or apply it once, in the environment."
    )


def in_time_order(view: View, source: Source, scores: Leaves, transform: Transform) -> Leaves:
    """Returns the entries that the transform reads, as ``[length, lanes, ...]`` in time order.

    Stored entries are copied, and those in ``scores`` are passed on as they are.
    """
    ring, table, grid = view.ring, view.ring.table, (view.ring.length, view.ring.lanes)
    shapes = {p: table.template(p).shape[2:] if p in table.stored else None for p in source.paths}
    shapes |= {path: x.shape[2:] for path, x in scores.items()}
    ends = table.renumbering[0]
    needed = list(dict.fromkeys(transform_inputs(transform, shapes, ring.keys) + ends))
    source.check_known(path for part in parts_of(transform) for path in declared(part, "in_keys"))
    leaves = {path: scores[path] for path in needed if path in scores}
    for path in needed:
        if path in table.leaves and path not in scores and path not in source.changed:
            leaves[path] = torch.cat([table.leaves[path][rows] for _, rows in ring.runs()])
    if rebuilt := [path for path in needed if path not in leaves]:
        found = source.read(ring.grid().view(-1), rebuilt)
        leaves |= {path: x.unflatten(0, grid) for path, x in found.items()}
    view.annotate(leaves)
    # A new trajectory id after an end flag may mean that one agent finished, or that another
    # worker's steps begin. Only the observations tell which, and the transform may not get them, so
    # we mark the second case as a cut.
    if ends:
        cells = ring.cells(ring.grid())
        jumps = plain.ended_any(table.rule, cells) & ~plain.renumbered(table.rule, cells)
        leaves[CUT_KEY] = jumps | leaves[CUT_KEY].view(grid) if CUT_KEY in leaves else jumps
    return leaves


def transform_inputs(
    transform: Transform | None, shapes: Mapping[Path, torch.Size | None], keys: Keys
) -> list[Path]:
    """Returns the keys of the entries that the transform gets.

    ``shapes`` has each entry's shape for one step, or None for an entry that is not stored, such as
    a history window.
    """
    wanted = [STEPS_TO_NEXT, BURN_IN_MASK, (REWRITTEN,)]
    for part in parts_of(transform):
        if isinstance(part, ScoreTransform):
            names = merged_keys(keys, part.keys)
            read = [
                path for field in (*fields_read(part), "value") for path in paths_of(names, field)
            ]
            wanted += flag_paths(names, shapes.__contains__).values()
            wanted += [*paths_of(names, "skip"), *map(as_path, part.in_keys)]
        elif getattr(part, "in_keys", None):
            read = [as_path(key) for key in part.in_keys]
            wanted += [
                p for p, shape in shapes.items() if shape is not None and math.prod(shape) == 1
            ]
        else:
            return list(shapes)
        wanted += read + [("next", *path) for path in read]
    return under(shapes, wanted)


def score_outputs(transform: Transform, keys: Keys) -> set[Path]:
    """Returns the keys that this package's estimators within ``transform`` write."""
    parts = [part for part in parts_of(transform) if isinstance(part, ScoreTransform)]
    return {path_of(merged_keys(keys, p.keys), field) for p in parts for field in fields_written(p)}


def lacking_inputs(view: View, transform: Transform, fresh: Collection[Path]) -> Tensor | None:
    """Returns, for each step, whether an estimator would read a score that the step never got.

    The result is None if there is no such step. Entries in ``fresh`` are never missing.
    """
    assert view.store is not None
    ring, made, read = view.ring, set(fresh), set()
    for part in parts_of(transform):
        if isinstance(part, ScoreTransform):
            names = merged_keys(ring.keys, part.keys)
            read |= {p for field in fields_read(part) for p in paths_of(names, field)} - made
            made |= score_outputs(part, ring.keys)
        elif outputs := declared(part, "out_keys"):
            made |= outputs
        else:  # A bare function may write anything.
            break
    found = [x for path in read if (x := view.store.lacking(ring, path)) is not None]
    if not found:
        return None
    lacking = torch.stack(found).any(0) & ring.usable()
    return lacking if lacking.any() else None


def run_transform(
    transform: Transform, work: TensorDictBase, keys: Keys, fresh: Collection[Path], laid_out: bool
) -> Leaves:
    """Runs the transform on ``work``, and returns the entries that it wrote.

    ``laid_out`` tells our transforms that a buffer arranged the steps, so they ignore their
    ``time_dim``. Raises if the transform changes the behavior policy's log-probability, or rewrites
    an entry from itself a second time.
    """
    leaves, batch = take_apart(work)[0], work.batch_size
    behavior = {p: leaves[p].clone() for p in under(leaves, paths_of(keys, "action_log_prob"))}
    watched = suspects(transform, work, keys, {*fresh, *score_outputs(transform, keys)})
    before = {path: fingerprints(leaves[path], batch) for path in watched}
    untouched = work.copy() if watched else work
    for path in watched:  # The transform gets copies, since it may work in place and then fail.
        work.set(path, leaves[path].clone())
    written = _written(transform, work, keys, laid_out)
    for path, kept in behavior.items():
        if differs(written.pop(path, kept).reshape(1, -1).to(kept), kept.reshape(1, -1)):
            raise ValueError(
                f"The transform changed {show(path)}, which refresh never overwrites, since it "
                "records the policy that acted. Write to another key."
            )
    for path in before.keys() & written.keys():
        after = fingerprints(written[path], batch)
        changed, mark = after != before[path], leaves.get(fingerprint_key(path))
        applied = changed & False if mark is None else moved(mark, after.device) == before[path]
        if (applied & changed).any():
            outcomes = []
            # Run it on both values, to see whether its output depends on the entry.
            for x in (leaves[path], written[path]):
                with torch.random.fork_rng([x.device] if x.is_cuda else []):
                    again = _written(
                        transform, untouched.clone().set(path, x.clone()), keys, laid_out
                    )
                outcomes.append(fingerprints(again.get(path, x), batch))
            if not torch.equal(*outcomes):
                raise compounding(path)
        written[fingerprint_key(path)] = after * (changed | applied)
    return written


def _written(transform: Transform, work: TensorDictBase, keys: Keys, laid_out: bool) -> Leaves:
    before = versions(work)
    with using_keys(keys, laid_out):
        result = transform(work)
    result = work if result is None else result
    if not isinstance(result, TensorDictBase) or result.batch_size != work.batch_size:
        found = list(result.shape) if hasattr(result, "shape") else type(result).__name__
        raise ValueError(f"transform must return a TensorDict of {list(work.shape)}, got {found}.")
    return {path: x.detach() for path, x in written_since(before, result).items()}

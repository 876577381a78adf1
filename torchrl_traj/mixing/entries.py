"""Decides which entries a ``MixedBuffer``'s batch has, and checks that its members agree on them.

A *row* of a batch is one step or one slice. An entry's *kind* is its shape for one step, together
with its dtype.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch

from torchrl_traj.keys import INDEX, STEPS_TO_NEXT, WEIGHT, Keys, Path, path_of, paths_of, show
from torchrl_traj.mixing.flags import Implied, implied_flags
from torchrl_traj.observations import OBSERVATION_ADVICE, observations_of_batch
from torchrl_traj.ring.read import Constant
from torchrl_traj.tensors import Groups, dict_observation_hint, texts_of, under

SOURCE = ("source",)
Kinds = dict[Path, tuple[tuple[int, ...], torch.dtype]]  # the kind of each entry


class Origin(NamedTuple):
    """Identifies the member that some rows come from."""

    name: str
    position: int
    keys: Keys


class Form(NamedTuple):
    """Describes the rows that one member gives, without their values."""

    origin: Origin
    row_shape: tuple[int, ...]  # the batch dims after the first
    timed: bool  # whether the last batch dim is named "time"
    device: torch.device
    kinds: Kinds
    groups: Groups  # the nested TensorDicts, and which entries are text


class Entries(NamedTuple):
    """The entries of a mixed batch, and how each member fills in those that it lacks."""

    kinds: Kinds
    constants: list[list[Constant]]  # for each form, the entries that get a fixed value
    implied: list[list[Implied]]  # for each form, the end flags derived from its other flags


def stand_ins(keys: Keys) -> dict[Path, int]:
    """Returns the default value of each entry that a batch keeps even if some members lack it."""
    return {
        **dict.fromkeys(paths_of(keys, "skip"), 0),
        WEIGHT: 1,
        STEPS_TO_NEXT: 1,
        path_of(keys, "mask"): 1,
        path_of(keys, "index_serial"): -1,
    }


def common_entries(forms: list[Form], wanted: Collection[Path]) -> Entries:
    """Returns the entries of a batch made from these forms. Raises if the forms disagree.

    ``wanted`` has the keys of any ``out``. End flags among them are derived for members that lack
    them.
    """
    first = forms[0]
    values: dict[Path, int] = {}
    for form in forms:
        if form.row_shape != first.row_shape:
            shapes = [f"shaped {['rows', *x.row_shape]}" for x in (first, form)]
            raise _disagreement(
                "The batch",
                first,
                form,
                shapes,
                ("Give them like samplers (both of steps, or both of equally long slices)"),
            )
        if SOURCE in form.kinds:
            raise ValueError(
                f"The member {form.origin.name!r} has an entry 'source', but a MixedBuffer uses "
                "that key to say which member each step came from. Rename the entry."
            )
        values |= stand_ins(form.origin.keys)
    implied = implied_flags([(form.kinds, form.origin.keys) for form in forms], wanted)
    forms = [_with_implied(form, own) for form, own in zip(forms, implied)]
    kinds: Kinds = {}
    for path in dict.fromkeys(path for form in forms for path in form.kinds):
        holders = [form for form in forms if path in form.kinds]
        if len(holders) == len(forms) or path in values:
            kinds[path] = _agreed_kind(path, holders, converts=path in values)
    _check_observations(forms, kinds)
    kinds[SOURCE] = (), torch.int64
    constants = []
    for form in forms:
        own = values | {SOURCE: form.origin.position}
        absent = [path for path in kinds if path not in form.kinds]
        constants.append([Constant(path, *kinds[path], own[path]) for path in absent])
    return Entries(kinds, constants, implied)


def _with_implied(form: Form, implied: list[Implied]) -> Form:
    """Adds derived flags to a form. Each has the shape and dtype of a flag that it comes from."""
    kinds = {flag.path: form.kinds[next(iter(flag.sources.values()))] for flag in implied}
    return form._replace(kinds=form.kinds | kinds)


def _check_observations(forms: list[Form], common: Kinds) -> None:
    """Raises if keeping only the ``common`` entries would lose the members' observations.

    The batch needs all those that ``Keys(observation=...)`` names, or else at least one.
    """
    hint = max(dict_observation_hint(forms[0].kinds, form.kinds) for form in forms)
    named = [path for form in forms for path in paths_of(form.origin.keys, "observation")]
    if any(form.origin.keys.observation is not None for form in forms):
        # If no member's batch has a named entry, a transform has replaced it, which is no error.
        for path in [path for form in forms for path in under(form.kinds, named)]:
            lacking = [form.origin.name for form in forms if path not in form.kinds]
            if lacking:
                raise ValueError(
                    f"Keys(observation=...) names {show(path)}, but the batch would not have it, "
                    f"since the member {lacking[0]!r} lacks it. Give the members the same names."
                    + hint
                )
        if not named or under(common, named):
            return
    seen = {form.origin.name: _observations(form) for form in forms}
    if any(seen.values()) and common.keys().isdisjoint(sum(seen.values(), [])):
        found = "; ".join(
            f"{name!r} has {', '.join(map(show, x)) or 'none'}" for name, x in seen.items()
        )
        raise ValueError(
            f"The batch would have no observations, since the members share none: {found}. Give "
            "them the same names. For a Minari dataset, read.minari gives the collector's names. "
            f"{OBSERVATION_ADVICE}{hint}"
        )


def _observations(form: Form) -> list[Path]:
    """Returns the keys of a member's observations, leaving out text."""
    texts = texts_of(form.groups)
    paths = [path for path in form.kinds if path[0] and path not in texts]
    return observations_of_batch(paths, form.origin.keys)


def _agreed_kind(
    path: Path, forms: list[Form], converts: bool
) -> tuple[tuple[int, ...], torch.dtype]:
    """Returns the shape and dtype of an entry in the batch. Raises if the members disagree.

    With ``converts``, their dtypes may differ, and the first member's is used. An ``index`` becomes
    (row, lane) pairs if only some members have lanes.
    """
    first = forms[0]
    if path == INDEX and {form.kinds[path][0] for form in forms} == {(), (2,)}:
        return (2,), torch.int64
    shape, dtype = first.kinds[path]
    for form in forms:
        own_shape, own_dtype = form.kinds[path]
        if form.groups.get(path) != first.groups.get(path):
            sides = ["text" if path in x.groups else "a tensor" for x in (first, form)]
            raise _disagreement(show(path), first, form, sides, "Convert one")
        if own_shape != shape or (own_dtype is not dtype and not converts):
            sides, advice = (
                [f"{dtype} {list(shape)}", f"{own_dtype} {list(own_shape)}"],
                "Convert one",
            )
            if own_shape == shape and {dtype, own_dtype} == {torch.float32, torch.float64}:
                wide = (first if dtype is torch.float64 else form).origin.name
                advice = f"Call append_transform(DoubleToFloat()) on {wide!r}"
            raise _disagreement(show(path), first, form, sides, advice)
    return shape, dtype


def _disagreement(what: str, one: Form, other: Form, sides: list[str], advice: str) -> ValueError:
    """Returns the error for two members that differ. ``sides`` says what was found in each."""
    found = " but ".join(f"{side} in {x.origin.name!r}" for x, side in zip((one, other), sides))
    return ValueError(f"{what} is {found}. {advice}, so that their rows can be joined.")

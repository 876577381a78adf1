"""The names of a trajectory's entries, and which of them the boundary rule reads."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from torchrl_traj.checks import Checked

# The names of a trajectory's entries, and how they are looked up.

Key = str | tuple[str, ...]
Path = tuple[str, ...]
Has = Callable[[Path], bool]

INDEX: Path = ("index",)  # TorchRL's note of where a step was stored
WEIGHT: Path = ("priority_weight",)
STEPS_TO_NEXT: Path = ("steps_to_next_obs",)  # marks n-step transitions
ENDPOINT: Path = ("endpoint_index",)  # where an n-step transition ends
BURN_IN_MASK: Path = ("burn_in_mask",)
REWRITTEN = "rewritten"  # the group in which refresh notes what it has rewritten

SCORE_FIELDS = (
    "value",
    "next_value",
    "target_log_prob",
    "rho",
    "returns",
    "advantage",
    "value_target",
)
UNSET_BY_DEFAULT = ("observation", "skip")
_HEADS = ("action", "action_log_prob", "target_log_prob")
_IGNORABLE = ("traj_ids", "is_init", "mask", "env_index", "episode_start", "index_serial")
_OUTCOMES = ("reward", "done", "terminated", "truncated")


# A default is told from the same name given by the user by its type, which survives
# dataclasses.replace and pickling.
class _DefaultName(str):
    pass


class _DefaultPath(tuple):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Keys:
    """Immutable names of the entries that this package reads and writes.

    Any name may be nested. An input that you name must exist, even if its default is optional.
    ``reward`` and the end flags are also found if you leave out the leading ``"next"``, as in
    TorchRL's ``set_keys``. ``terminated`` and ``truncated`` default to the group of ``done``, and
    ``next_value`` to ``("next", value)``. ``action`` and the log-probabilities may be lists, with
    one key per action head. None for ``traj_ids``, ``is_init`` or ``mask`` ignores that entry.
    Another name or None for ``env_index``, ``episode_start`` or ``index_serial`` leaves that name
    to a column of your own.

    ``observation`` is one key or a list of keys, each for an entry or a group. These are compared
    where one write meets another, get next entries when episodes are loaded, and must be in a
    mix's batches. ``()`` means that there are none. By default they are found by their names.

    ``skip`` names a bool entry that is True at steps which are context and no action, such as a
    prompt's tokens. They stay linked. Estimators pass over them, and draws mask them.

    Example:
        >>> Keys(reward=("next", "agents", "reward"), value=("agents", "state_value"))
        Keys(reward=('next', 'agents', 'reward'), value=('agents', 'state_value'))
    """

    observation: Key | list[Key] | None = None
    reward: Key = _DefaultPath(("next", "reward"))
    done: Key = _DefaultPath(("next", "done"))
    terminated: Key = _DefaultPath(("next", "terminated"))
    truncated: Key = _DefaultPath(("next", "truncated"))
    traj_ids: Key | None = _DefaultPath(("collector", "traj_ids"))
    is_init: Key | None = _DefaultName("is_init")
    mask: Key | None = _DefaultPath(("collector", "mask"))
    action: Key | list[Key] = _DefaultName("action")
    action_log_prob: Key | list[Key] = _DefaultName("action_log_prob")
    target_log_prob: Key | list[Key] = _DefaultName("target_log_prob")
    value: Key = _DefaultName("state_value")
    next_value: Key = _DefaultPath(("next", "state_value"))
    rho: Key = _DefaultName("rho")
    returns: Key = _DefaultName("returns")
    advantage: Key = _DefaultName("advantage")
    value_target: Key = _DefaultName("value_target")
    # TorchRL's AsyncBatchedCollector interleaves its environments, and tells them apart by this.
    env_index: Key | None = _DefaultName("env_index")
    episode_start: Key | None = _DefaultName("episode_start")  # Slices bring it.
    index_serial: Key | None = _DefaultName("index_serial")  # a drawn step's lasting number
    skip: Key | None = None

    def __post_init__(self) -> None:
        paths: dict[str, tuple[Path, ...]] = {}
        named = []
        for field in dataclasses.fields(self):
            key = getattr(self, field.name)
            if key is None and field.name in UNSET_BY_DEFAULT:
                paths[field.name] = ()
                continue
            if field.name == "observation":
                paths[field.name] = _observation_paths(key)
                named.append(field.name)
                continue
            if not isinstance(key, (_DefaultName, _DefaultPath)):
                named.append(field.name)
            if key is None and field.name in _IGNORABLE:
                key = field.default  # Where reads put their own mask or is_init.
            if isinstance(key, list) and not (key and field.name in _HEADS):
                raise TypeError(f"Keys({field.name}={key!r}): give one key, a string or a tuple.")
            paths[field.name] = tuple(map(as_path, key if isinstance(key, list) else [key]))
        if "next_value" not in named:
            paths["next_value"] = (("next", *paths["value"][0]),)
        if set(paths["action_log_prob"]) & set(paths["target_log_prob"]):
            raise ValueError("action_log_prob is never overwritten: name target_log_prob apart.")
        self.__dict__.update(_paths=paths, _named=tuple(named))

    def __getstate__(self) -> dict[str, object]:
        return {field: getattr(self, field) for field in named(self)}

    def __setstate__(self, state: dict[str, Key]) -> None:
        # The first release saved every field, and what it had derived from them.
        Keys.__init__(self, **{field: key for field, key in state.items() if field[0] != "_"})

    def __hash__(self) -> int:
        return hash(tuple(self.__dict__["_paths"].values()))

    def __repr__(self) -> str:
        return f"Keys({', '.join(f'{n}={getattr(self, n)!r}' for n in named(self))})"


def _observation_paths(given: Key | list[Key]) -> tuple[Path, ...]:
    if given == ():
        return ()
    paths = tuple(map(as_path, given if isinstance(given, list) else [given]))
    if any(path[0] == "next" for path in paths):
        raise ValueError(f"Keys(observation={given!r}) takes keys without 'next'.")
    return paths


def as_path(key: object) -> Path:
    """A key as a flat tuple of strings."""
    if isinstance(key, str):
        return ("".join(key),)
    if isinstance(key, tuple) and key:
        return tuple(part for item in key for part in as_path(item))
    raise TypeError(f"A key is a string or a tuple of strings, got {key!r}.")


def show(path: Path) -> str:
    """A key as users write it."""
    return repr(path[0] if len(path) == 1 else path)


def named(keys: Keys) -> tuple[str, ...]:
    """The fields that the user gave."""
    return keys._named  # type: ignore[attr-defined]


def paths_of(keys: Keys, field: str) -> tuple[Path, ...]:
    return keys._paths[field]  # type: ignore[attr-defined]


def path_of(keys: Keys, field: str) -> Path:
    return paths_of(keys, field)[0]


def path_or_none(keys: Keys, field: str) -> Path | None:
    return None if getattr(keys, field) is None else path_of(keys, field)


def locate(keys: Keys, field: str, has: Has) -> Path | None:
    """Where the data holds an optional entry. Raises if the user named it and it is not there."""
    path = path_of(keys, field)
    if field in named(keys):
        if getattr(keys, field) is None:
            return None
        # TorchRL keeps flags at the root too, where they are always False: "next" goes first.
        if field in _OUTCOMES and path[0] != "next" and has(("next", *path)):
            return ("next", *path)
        if not has(path):
            raise missing(field, path)
    elif field in ("terminated", "truncated") and "done" in named(keys):
        sibling = (*require(keys, "done", has)[:-1], field)
        if has(sibling):
            return sibling
    return path if has(path) else None


def skip_path(keys: Keys, has: Has) -> Path | None:
    """The entry that ``Keys(skip=...)`` names, which must be there; None if it names none."""
    return None if keys.skip is None else require(keys, "skip", has)


def require(keys: Keys, field: str, has: Has) -> Path:
    """Where the data holds an entry that must be there."""
    path = locate(keys, field, has)
    if path is None:
        raise missing(field, path_of(keys, field))
    return path


_ADVICE = {
    "value": "Write it with refresh(data, critic=...)",
    "next_value": "Write it with refresh(data, critic=...)",
    "target_log_prob": "Write it with refresh(data, actor=...)",
    "action_log_prob": "Collect with an actor that has return_log_prob=True. VectorCollector "
    "stores none if a later module, such as EGreedyModule, replaces the action: write the "
    "log-probability of the action that is taken",
    "rho": "Run RhoTransform first",
    "advantage": "Write it with refresh(buffer, critic=..., transform=GAETransform(...))",
}


def missing(field: str, path: Path) -> KeyError:
    advice = _ADVICE.get(field, "Add it")
    return KeyError(f"The data has no {show(path)}. {advice}, or name it with Keys({field}=...).")


DEFAULT_KEYS = Keys()


def checked_keys(keys: Keys | None) -> Keys | None:
    if keys is not None and not isinstance(keys, Keys):
        raise TypeError(f"keys must be a Keys(...), got {type(keys).__name__}.")
    return keys


def keys_attribute() -> Checked[Keys | None]:
    return Checked(lambda _, keys: checked_keys(keys))


def overlaid(base: Keys, own: Keys | None) -> Keys:
    """``base``, but for the fields that ``own`` names."""
    if own is None or own is base or not named(base):
        return own or base
    return dataclasses.replace(base, **{field: getattr(own, field) for field in named(own)})


# Which entries of the data the boundary rule reads.

# True on a step whose link to the next was cut by ``extend(..., continues=False)`` or ``+``.
CUT_KEY: Path = ("collector", "cut")

END_FLAGS = ("done", "terminated", "truncated")
FLAG_FIELDS = (*END_FLAGS, "mask", "is_init", "traj_ids")


def flag_paths(keys: Keys, has: Has) -> dict[str, Path]:
    """The entries that the rule reads, among those that the data has."""
    found = {field: locate(keys, field, has) for field in FLAG_FIELDS}
    if found["done"] and found["terminated"]:
        found["truncated"] = None
    if found["is_init"] and keys.episode_start and has(path := path_of(keys, "episode_start")):
        found["episode_start"] = path
    lacks_ids = found["traj_ids"] is None and keys.traj_ids is not None
    if lacks_ids and keys.env_index and has(path := path_of(keys, "env_index")):
        found["traj_ids"] = path
    found["cut"] = CUT_KEY if has(CUT_KEY) else None
    return {field: path for field, path in found.items() if path is not None}


def require_end_flags(fields: dict[str, Path], keys: Keys, who: str) -> None:
    if not [field for field in END_FLAGS if field in fields]:
        done, terminated, truncated = [show(path_of(keys, field)) for field in END_FLAGS]
        raise KeyError(
            f"{who} must know where episodes end, but the data has none of {done}, {terminated} "
            f"and {truncated}. Add one, or name it with Keys(done=...)."
        )


# How a buffer or refresh lends its keys to the transforms that it runs.
#
# They cannot be an argument: a user's own function, or one of TorchRL's wrappers, may stand between
# the buffer and our transform, and passes on nothing but the data. So they travel in a
# thread-local.


class _Loan(NamedTuple):
    keys: Keys = DEFAULT_KEYS
    laid_out: bool = False  # The lender has laid the steps out as [B, T] itself.


_NO_LOAN = _Loan()
_this_thread = threading.local()


def _loan() -> _Loan:
    return _NO_LOAN if torch.compiler.is_compiling() else getattr(_this_thread, "loan", _NO_LOAN)


def keys_in_force(own: Keys | None) -> Keys:
    """A transform's own keys, over those of the buffer or ``refresh`` that is running it."""
    return overlaid(_loan().keys, own)


def is_laid_out_by_buffer() -> bool:
    """Whether the running transform got its steps from a buffer's write, or from its refresh."""
    return _loan().laid_out


def time_dim_in_force(own: int | None) -> int | None:
    """A transform's ``time_dim`` describes the user's data, not what a buffer has laid out anew."""
    return None if is_laid_out_by_buffer() else own


@contextmanager
def lending_keys(keys: Keys, laid_out: bool = False) -> Iterator[None]:
    """Lends ``keys`` to the transforms that this thread runs meanwhile."""
    before = _loan()
    _this_thread.loan = _Loan(keys, laid_out)
    try:
        yield
    finally:
        _this_thread.loan = before

"""``Keys``, which names the entries of a trajectory, and the functions that look those entries up.

A ``Key`` is a name as users write it: a string, or a tuple for a nested entry. A ``Path`` is the
same name as a flat tuple of strings. A *field* is the name of an attribute of ``Keys``, such as
"reward". A ``Has`` is a function that tells whether the data has a given path.

The file also finds the flags that decide where episodes begin and end (``flag_paths``), and passes
a buffer's keys to the transforms that it runs (``using_keys``).
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from torchrl_traj.checks import Checked

Key = str | tuple[str, ...]
Path = tuple[str, ...]
Has = Callable[[Path], bool]

INDEX: Path = ("index",)  # TorchRL writes each sampled step's position in the storage here.
WEIGHT: Path = ("priority_weight",)
STEPS_TO_NEXT: Path = ("steps_to_next_obs",)  # Only n-step transitions have this entry.
ENDPOINT: Path = ("endpoint_index",)  # This is the index of an n-step transition's last step.
BURN_IN_MASK: Path = ("burn_in_mask",)
REWRITTEN = "rewritten"  # In this group, ``refresh`` records which entries it has rewritten.

# The fields whose entries ``refresh`` and the estimators compute.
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
# The fields that may be lists, with one key for each action head.
_HEADS = ("action", "action_log_prob", "target_log_prob")
# The fields that may be set to None.
_IGNORABLE = ("traj_ids", "is_init", "mask", "env_index", "episode_start", "index_serial")
_OUTCOMES = ("reward", "done", "terminated", "truncated")


# Defaults have types of their own, so that they can be distinguished from the same name given by
# the user. The type survives ``dataclasses.replace`` and pickling.
class _DefaultName(str):
    pass


class _DefaultPath(tuple):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Keys:
    """The names of the entries that this package reads and writes. The object is immutable.

    The defaults follow TorchRL, so give only the names that differ in your data. Each key is a
    string, or a tuple of strings for a nested entry. An input that you name must exist in the data,
    even if it is optional by default. The reward and the three end flags are also found if you
    leave out the leading ``"next"``, as in TorchRL's ``set_keys``.

    Args:
        observation: the observations, as one key or a list of keys, each for an entry or a group.
            They are compared to decide whether a write continues the previous one, they get next
            entries when episodes are loaded, and they must be in the batches of a ``MixedBuffer``.
            ``()`` means that there are none. By default, they are the entries whose key has a part
            that begins with "obs" or "pixels". See the manual's page on the layout for data without
            such names.
        reward: the reward of each step. The default is ``("next", "reward")``.
        done: the flag that is True at an episode's last step, however it ended. The default is
            ``("next", "done")``. One of the three end flags is enough.
        terminated: the flag that is True if the episode reached a terminal state, whose value is
            not bootstrapped. The default is "terminated" in the group of ``done``.
        truncated: the flag that is True if the episode was cut short, as by a time limit. The
            default is "truncated" in the group of ``done``.
        traj_ids: the optional id of each step's trajectory. A change of id separates two
            trajectories. The default is ``("collector", "traj_ids")``, and None ignores the entry.
        is_init: the optional flag that is True at the first step after a reset. The default is
            "is_init", and None ignores the entry.
        mask: the optional flag that is False on padding. The default is ``("collector", "mask")``,
            and None ignores the entry.
        action: the action, or a list with one key for each action head. The default is "action".
        action_log_prob: the action's log-probability under the behaviour policy that took it, or a
            list with one key for each head. It is never overwritten. The default is
            "action_log_prob".
        target_log_prob: the action's log-probability under the current policy, which ``refresh``
            writes, or a list with one key for each head. It must differ from ``action_log_prob``.
            The default is "target_log_prob".
        value: the critic's value of the step's observation. The default is "state_value".
        next_value: the critic's value of the next observation. The default is ``value`` under
            "next".
        rho: the importance weight, which is the ratio of the current policy's probability of the
            action to the behaviour policy's. The default is "rho".
        returns: the discounted return that the transforms write. The default is "returns".
        advantage: the advantage that the estimators write. The default is "advantage".
        value_target: the critic's regression target, which the estimators write. The default is
            "value_target".
        env_index: the index of each step's environment, as TorchRL's ``AsyncBatchedCollector``
            writes it. It serves as the trajectory id in data that has none. The default is
            "env_index". If you have an unrelated entry of that name, pass another name or None.
        episode_start: the flag in sampled slices that is True only at an episode's real start,
            whereas their ``is_init`` also marks the start of each slice. The default is
            "episode_start". Pass another name or None to free that name for your own entry.
        index_serial: the serial number in sampled batches that identifies each step, so that
            priority updates and ``write_back`` can tell if it has been overwritten. The default is
            "index_serial". Pass another name or None to free that name for your own entry.
        skip: a bool entry that is True at steps that are context and not actions, such as the
            tokens of a prompt. These steps stay part of their episode, but estimators pass over
            them, and sampled batches mask them. By default, no step is skipped.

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
    env_index: Key | None = _DefaultName("env_index")
    episode_start: Key | None = _DefaultName("episode_start")
    index_serial: Key | None = _DefaultName("index_serial")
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
                key = field.default  # Reads still write their own mask or is_init under this name.
            if isinstance(key, list) and not key:
                raise TypeError(
                    f"Keys({field.name}=[]) names no entry: give one key, a string or a tuple."
                )
            if isinstance(key, list) and field.name not in _HEADS:
                raise TypeError(
                    f"Keys({field.name}={key!r}) cannot take this list: give one key, a string or "
                    "a tuple. Only observation, action, action_log_prob and target_log_prob take "
                    "a list of keys."
                )
            paths[field.name] = tuple(map(as_path, key if isinstance(key, list) else [key]))
        if "next_value" not in named:
            paths["next_value"] = (("next", *paths["value"][0]),)
        if set(paths["action_log_prob"]) & set(paths["target_log_prob"]):
            raise ValueError(
                "action_log_prob and target_log_prob have the same key, but refresh writes "
                "target_log_prob, and action_log_prob is never overwritten. Give target_log_prob "
                "another name."
            )
        self.__dict__.update(_paths=paths, _named=tuple(named))

    def __getstate__(self) -> dict[str, object]:
        return {field: getattr(self, field) for field in named(self)}

    def __setstate__(self, state: dict[str, Key]) -> None:
        # Pickles of the first release also hold derived attributes, whose names begin with "_".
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
        raise ValueError(
            f"Keys(observation={given!r}) takes keys without 'next'. Name the observation itself; "
            "its next entry is found under the same name in 'next'."
        )
    return paths


def as_path(key: object) -> Path:
    """Returns a key as a flat tuple of strings."""
    if isinstance(key, str):
        return ("".join(key),)
    if isinstance(key, tuple) and key:
        return tuple(part for item in key for part in as_path(item))
    raise TypeError(f"A key must be a string or a tuple of strings, got {key!r}.")


def show(path: Path) -> str:
    """Formats a path for a message, as a user would write the key."""
    return repr(path[0] if len(path) == 1 else path)


def named(keys: Keys) -> tuple[str, ...]:
    """Returns the fields that the user set, as opposed to those left at their defaults."""
    return keys._named  # type: ignore[attr-defined]


def paths_of(keys: Keys, field: str) -> tuple[Path, ...]:
    """Returns all the paths of a field. A list gives several, and an unset field none."""
    return keys._paths[field]  # type: ignore[attr-defined]


def path_of(keys: Keys, field: str) -> Path:
    """Returns the first path of a field. A field that ignores its entry gives its default."""
    return paths_of(keys, field)[0]


def path_or_none(keys: Keys, field: str) -> Path | None:
    """Returns the first path of a field, or None if the field is set to None."""
    return None if getattr(keys, field) is None else path_of(keys, field)


def locate(keys: Keys, field: str, has: Has) -> Path | None:
    """Returns the path at which the data holds a field's entry, or None if it has no such entry.

    Raises if the user named the entry and it is missing.
    """
    path = path_of(keys, field)
    if field in named(keys):
        if getattr(keys, field) is None:
            return None
        # Look under "next" first, because TorchRL also keeps end flags at the root, where they are
        # always False.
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
    """Returns the path that ``Keys(skip=...)`` names, or None. Raises if the data lacks it."""
    return None if keys.skip is None else require(keys, "skip", has)


def require(keys: Keys, field: str, has: Has) -> Path:
    """Returns the path at which the data holds a field's entry, and raises if it is missing."""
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
    """Returns the error for a missing entry, with advice on how to produce it."""
    advice = _ADVICE.get(field, "Add it")
    return KeyError(f"The data has no {show(path)}. {advice}, or name it with Keys({field}=...).")


DEFAULT_KEYS = Keys()


def checked_keys(keys: Keys | None) -> Keys | None:
    if keys is not None and not isinstance(keys, Keys):
        raise TypeError(f"keys must be a Keys(...), got {type(keys).__name__}.")
    return keys


def keys_attribute() -> Checked[Keys | None]:
    """Returns a descriptor for an attribute that must be a ``Keys`` or None."""
    return Checked(lambda _, keys: checked_keys(keys))


def merged_keys(base: Keys, own: Keys | None) -> Keys:
    """Returns ``base``, with the fields that the user set in ``own`` replaced by those."""
    if own is None or own is base or not named(base):
        return own or base
    return dataclasses.replace(base, **{field: getattr(own, field) for field in named(own)})


# This entry is True on a step that is not continued by the following one, although no end flag says
# so. ``extend(..., continues=False)`` and joining buffers with ``+`` make such cuts.
CUT_KEY: Path = ("collector", "cut")

END_FLAGS = ("done", "terminated", "truncated")
FLAG_FIELDS = (*END_FLAGS, "mask", "is_init", "traj_ids")


def flag_paths(keys: Keys, has: Has) -> dict[str, Path]:
    """Returns the path of each entry of the data that helps to decide where episodes end.

    The result is keyed by field, and may also have "cut". It omits ``truncated`` if ``done`` and
    ``terminated`` are both present, since they imply it. Without trajectory ids, it gives the path
    of ``env_index`` as "traj_ids".
    """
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
    """Raises if ``fields``, from ``flag_paths``, has no end flag. ``who`` begins the message."""
    if not [field for field in END_FLAGS if field in fields]:
        done, terminated, truncated = [show(path_of(keys, field)) for field in END_FLAGS]
        raise KeyError(
            f"{who} must know where episodes end, but the data has none of {done}, {terminated} "
            f"and {truncated}. Add one, or name it with Keys(done=...)."
        )


class _Loan(NamedTuple):
    """What a buffer or ``refresh`` passes to the transforms that it runs. See ``using_keys``."""

    keys: Keys = DEFAULT_KEYS
    laid_out: bool = False  # True if the caller has already arranged the steps as [B, T].


_NO_LOAN = _Loan()
_this_thread = threading.local()


def _loan() -> _Loan:
    return _NO_LOAN if torch.compiler.is_compiling() else getattr(_this_thread, "loan", _NO_LOAN)


def keys_in_force(own: Keys | None) -> Keys:
    """Returns the keys of the running buffer or ``refresh``, overridden by ``own``."""
    return merged_keys(_loan().keys, own)


def is_laid_out_by_buffer() -> bool:
    """Returns whether the running transform got its steps from a buffer's write or refresh."""
    return _loan().laid_out


def time_dim_in_force(own: int | None) -> int | None:
    """Returns a transform's own ``time_dim``, or None if a buffer has rearranged the steps.

    That argument describes the user's data, and does not apply to the buffer's ``[B, T]`` layout.
    """
    return None if is_laid_out_by_buffer() else own


@contextmanager
def using_keys(keys: Keys, laid_out: bool = False) -> Iterator[None]:
    """Makes ``keys`` available to the transforms that this thread runs inside the block.

    The keys cannot be passed as an argument. A user's function, or one of TorchRL's wrappers, may
    stand between the buffer and our transform, and passes on nothing but the data. So they are kept
    in a thread-local variable. ``laid_out`` says that the caller has arranged the steps as
    ``[B, T]``.
    """
    before = _loan()
    _this_thread.loan = _Loan(keys, laid_out)
    try:
        yield
    finally:
        _this_thread.loan = before

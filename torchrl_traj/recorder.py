"""``Recorder``: trajectories from a hand-written loop, with late rewards and lanes out of step."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path as FilePath

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from torchrl_traj import compat
from torchrl_traj.checks import whole
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import hard_flag
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import DEFAULT_KEYS, Key, Path, path_of, show
from torchrl_traj.saving import files
from torchrl_traj.saving.state import Format, State, cloned, well_formed
from torchrl_traj.tensors import Leaves, assemble, check_fits, check_keys, moved, tensors_of

# Steps packed lane by lane, in storage that is allocated ahead.


class Lanes:
    """Lane b holds its steps in rows ``0:counts[b]`` of ``[rows, lanes, ...]`` columns.

    Everything that steers a write stays on the host, so no step waits for a GPU.
    """

    NOTES = ("real", "restart", "pending")  # unmasked; first after a reset; without its reward

    def __init__(self, lanes: int, rows: int) -> None:
        self.counts = np.zeros(lanes, np.int64)
        self.notes = {name: np.zeros((rows, lanes), bool) for name in self.NOTES}
        self._all = np.arange(lanes)
        self.columns: Leaves = {}
        self.device = torch.device("cpu")
        self.graphs: list[tuple[Path, np.ndarray, np.ndarray, Tensor]] = []  # key, rows, lanes

    def on_device(self, array: np.ndarray) -> Tensor:
        return moved(torch.from_numpy(array.copy()), self.device)

    def add_column(self, path: Path, like: Tensor) -> None:
        shape = (*self.notes["real"].shape, *like.shape[1:])
        with torch.inference_mode(False):
            self.columns[path] = torch.zeros(shape, dtype=like.dtype, device=self.device)

    def reserve(self, rows: int) -> None:
        have = len(self.notes["real"])
        if rows > have:
            more = max(rows - have, have)
            self.notes = {name: np.pad(x, ((0, more), (0, 0))) for name, x in self.notes.items()}
            with torch.inference_mode(False):
                for path, x in self.columns.items():
                    self.columns[path] = torch.cat([x, x.new_zeros(more, *x.shape[1:])])

    def push(self, leaves: Leaves, lanes: np.ndarray | None, **notes: np.ndarray | bool) -> None:
        """Appends one step to ``lanes``, or to all."""
        top = int(self.counts.max())
        self.reserve(top + 1)
        level = lanes is None and self.counts.min() == top
        chosen = slice(None) if lanes is None else lanes
        lanes, rows = self._all if lanes is None else lanes, self.counts[chosen].copy()
        where = top if level else (self.on_device(rows), self.on_device(lanes))
        for path, leaf in leaves.items():
            column = self.columns[path]
            if leaf.device != self.device or leaf.dtype is not column.dtype:
                leaf = moved(leaf, self.device).to(column.dtype)
            if leaf.requires_grad:
                if torch.is_grad_enabled():
                    self.graphs.append((path, rows, lanes, leaf.clone()))
                leaf = leaf.detach()
            column[where] = leaf
        for name, note in notes.items():
            self.notes[name][top if level else (rows, lanes)] = note
        self.counts[chosen] += 1

    def note(self, name: str, counts: np.ndarray) -> np.ndarray:
        """A note on the first ``counts`` steps of each lane, as ``[max(counts), lanes]``."""
        rows = counts.max()
        return self.notes[name][:rows] & (np.arange(rows)[:, None] < counts)

    def read(self, counts: np.ndarray, graphs: bool) -> Leaves:
        """The first ``counts`` steps of each lane, padded with zeros; perhaps views."""
        rows = int(counts.max())
        leaves = {path: column[:rows] for path, column in self.columns.items()}
        if counts.min() < rows:
            held = self.on_device(np.arange(rows)[:, None] < counts)
            leaves = {
                p: x.where(with_rank(held, x.ndim), x.new_zeros(())) for p, x in leaves.items()
            }
        for path in {entry[0] for entry in self.graphs} if graphs else ():
            _, at, lanes, values = zip(*[entry for entry in self.graphs if entry[0] == path])
            where = tuple(self.on_device(np.concatenate(part)) for part in (at, lanes))
            leaves[path] = leaves[path].index_put(where, torch.cat(values))
        return leaves

    def drop(self, counts: np.ndarray) -> None:
        """Removes the first ``counts`` steps of each lane."""
        self.counts = self.counts - counts
        left = int(self.counts.max())
        if left:
            rows = np.minimum(np.arange(left)[:, None] + counts, len(self.notes["real"]) - 1)
            lanes = np.arange(len(counts))
            where = self.on_device(rows), self.on_device(lanes)
            for column in self.columns.values():
                column[:left] = column[where]
            for note in self.notes.values():
                note[:left] = note[rows, lanes]
        graphs, self.graphs = self.graphs, []
        for path, rows, lanes, values in graphs if left else ():
            rows = rows - counts[lanes]
            kept = np.flatnonzero(rows >= 0)
            if kept.size:
                self.graphs.append((path, rows[kept], lanes[kept], values[self.on_device(kept)]))

    def place(self, other: Lanes, first: int) -> None:
        """Copies ``other``'s steps into the lanes from ``first`` on."""
        rows, lanes = int(other.counts.max()), slice(first, first + len(other.counts))
        self.reserve(rows)
        self.counts[lanes] = other.counts
        for name, note in other.notes.items():
            self.notes[name][:rows, lanes] = note[:rows]
        for path, column in other.columns.items():
            if path not in self.columns:
                self.add_column(path, column[0])
            self.columns[path][:rows, lanes] = column[:rows]
        self.graphs += [(p, at, ids + first, x.to(self.device)) for p, at, ids, x in other.graphs]


# The arguments of Recorder.append as checked tensors under TorchRL's keys.

REWARD, DONE, TERMINATED, TRUNCATED = [
    path_of(DEFAULT_KEYS, field) for field in ("reward", "done", "terminated", "truncated")
]
_RESERVED = {
    "next",
    "collector",
    "is_init",
    "next_reward",
    "next_done",
    "next_terminated",
    "next_truncated",
}


def lanes_of(env_ids: object, num_envs: int) -> np.ndarray:
    ids = np.asarray(env_ids.cpu() if isinstance(env_ids, Tensor) else env_ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"env_ids must be a list of integers, got {env_ids!r}.")
    unknown = ids[(ids < 0) | (ids >= num_envs)]
    if unknown.size:
        raise ValueError(f"Unknown env_ids {unknown.tolist()}: they run from 0 to {num_envs - 1}.")
    if len(set(ids.tolist())) < len(ids):
        raise ValueError(f"env_ids {ids.tolist()} has repeated ids. A lane steps once an append.")
    return ids.astype(np.int64)


def entries_of(values: Mapping[str, object], known: Mapping[Path, Tensor], count: int) -> Leaves:
    """Named values as ``[count, ...]`` tensors; ``next_x`` goes to ``("next", "x")``."""
    for name in _RESERVED.intersection(values):
        raise ValueError(f"The extra {name!r} clashes with what the recorder writes. Rename it.")
    keyed: dict[Key, object] = {
        ("next", name[5:]) if name.startswith("next_") else name: value
        for name, value in values.items()
    }
    leaves = tensors_of(keyed, known)
    for path, leaf in leaves.items():
        if not leaf.ndim or leaf.shape[0] != count:
            raise ValueError(
                f"{show(path)} has shape {list(leaf.shape)}, but its leading dim must be {count}: "
                "num_envs, or len(env_ids)."
            )
    return leaves


def outcomes_of(reward: object, terminated: object, truncated: object, count: int) -> Leaves:
    """A float32 reward, unless it is None, and bool flags, all with a trailing axis."""
    if terminated is None:
        raise TypeError("terminated must be given, with one flag for each environment.")
    leaves = entries_of(
        {"reward": reward, "terminated": terminated, "truncated": truncated}, {}, count
    )
    if truncated is None:
        leaves["truncated",] = torch.zeros_like(leaves["terminated",])
    outcomes: Leaves = {}
    for path, leaf in leaves.items():
        if len(path) > 1 or (path != ("reward",) and leaf.numel() != count):
            raise ValueError(f"{path[0]} must have one entry for each of {count} environments.")
        leaf = leaf.detach() if leaf.requires_grad else leaf
        if path != ("reward",):
            hard_flag(path[0], leaf)
        leaf = leaf.float() if path == ("reward",) else leaf.bool()
        outcomes["next", path[0]] = leaf if leaf.shape[1:][-1:] == (1,) else leaf.unsqueeze(-1)
    return outcomes


# Recorder: episodes, late rewards and flushing over packed lanes.

_FORMAT = Format("torchrl_traj.Recorder", version=1)
_LONGEST_LEAD = 256  # steps. A lane that is further behind another counts as stopped.
_MASK, _IS_INIT, _IDS = [path_of(DEFAULT_KEYS, field) for field in ("mask", "is_init", "traj_ids")]


class Recorder:
    """Collects the steps of ``num_envs`` environments from a hand-written loop.

    It writes TorchRL's keys, with a float32 reward and bool flags shaped ``[B, T, 1]``, the mask,
    ``is_init``, and trajectory ids that stay unique across lanes, flushes and resets (-1 on
    padding). ``len`` counts the unmasked steps that it holds.

    Args:
        num_envs: the number of lanes.
        buffer: if given, the steps that all lanes have move there, as one growing rollout. A lane
            that falls hundreds of steps behind is padded, until it steps again.
        flush_every: how many such steps to gather for each write.

    Example:
        >>> recorder = Recorder(2)
        >>> recorder.append(observation=[[0.0], [5.0]], action=[1, 0], reward=[1.0, 0.5],
        ...                 next_observation=[[1.0], [6.0]], terminated=[False, True])
        >>> recorder.append(observation=[[1.0]], action=[0], reward=[1.0],
        ...                 next_observation=[[2.0]], terminated=[True], env_ids=[0])
        >>> recorder.to_tensordict()["collector", "mask"]
        tensor([[ True,  True],
                [ True, False]])
    """

    def __init__(
        self, num_envs: int, buffer: ReplayBuffer | None = None, *, flush_every: int = 32
    ) -> None:
        self.num_envs = whole("num_envs", num_envs)
        self.flush_every = whole("flush_every", flush_every)
        if buffer is not None and not hasattr(buffer, "extend"):
            raise TypeError(f"buffer must be a replay buffer, got {type(buffer).__name__}.")
        self.buffer = buffer
        self._lanes = Lanes(self.num_envs, min(self.flush_every, 32))
        self._restart = np.ones(self.num_envs, bool)  # The lane's next real step follows a reset.
        # By lane, as of the oldest step held: whether an episode is due, and how many have begun.
        self._waiting = torch.ones(self.num_envs, dtype=torch.bool)
        self._episodes = torch.zeros(self.num_envs, dtype=torch.int64)
        self._stopped = np.zeros(self.num_envs, bool)  # Such a lane holds no other back.
        self._restarts_midway = False  # A restart gives a new id, but begins no episode.
        self._in_rollout = False
        self._write_count: int | None = None  # The buffer's, after this recorder's last write.

    def __len__(self) -> int:
        counts = self._lanes.counts
        return int(
            (
                self._real(counts)
                if _MASK in self._lanes.columns
                else self._lanes.note("real", counts)
            ).sum()
        )

    def _real(self, counts: np.ndarray) -> Tensor:
        """Which of the first ``counts`` steps are unmasked. A mask from a GPU is a column."""
        store = self._lanes
        real = store.on_device(store.note("real", counts))
        return real & store.columns[_MASK][: len(real)] if _MASK in store.columns else real

    def append(
        self,
        *,
        observation: object,
        action: object,
        reward: object,
        next_observation: object,
        terminated: object,
        truncated: object = None,
        env_ids: object = None,
        **extras: object,
    ) -> None:
        """Records a copy of one step. A step that is refused leaves the recorder as it was.

        Values are tensors, arrays, lists or nested dicts of them, with leading dim ``num_envs``.

        Args:
            reward: None leaves the step pending, until ``set_rewards``.
            next_observation: at an episode's end, its true final observation.
            env_ids: step only these lanes; the leading dim is then ``len(env_ids)``.
            **extras: the same names every step. ``next_x`` goes to ``("next", "x")``. They keep
                their autograd graph in ``to_tensordict``.
        """
        lanes = None if env_ids is None else lanes_of(env_ids, self.num_envs)
        if lanes is not None and not len(lanes):
            return
        values = {
            "observation": observation,
            "action": action,
            "next_observation": next_observation,
        }
        self._record(values | extras, reward, terminated, truncated, lanes)

    def _checked(self, values: dict[str, object], count: int) -> Leaves:
        """``values`` as tensors that fit their columns, as far as those exist."""
        columns = self._lanes.columns
        leaves = entries_of(values, columns, count)
        for path, leaf in leaves.items():
            if path in columns:
                check_fits(path, leaf, columns[path], 1, 2)
        return leaves

    def _record(
        self,
        values: dict[str, object],
        reward: object,
        terminated: object,
        truncated: object,
        lanes: np.ndarray | None,
        real: Tensor | np.ndarray | bool = True,
    ) -> None:
        store, count = self._lanes, self.num_envs if lanes is None else len(lanes)
        leaves = self._checked(values, count) | outcomes_of(reward, terminated, truncated, count)
        if isinstance(real, Tensor):
            leaves[_MASK], real = real, True
        if store.columns:
            check_keys([path for path in leaves if path != REWARD], store.columns, [REWARD])
        else:
            store.device = next((x.device for x in leaves.values() if not x.is_cpu), store.device)
        if REWARD in leaves and REWARD in store.columns:
            check_fits(REWARD, leaves[REWARD], store.columns[REWARD], 1, 2)
        for path, leaf in leaves.items():
            if path not in store.columns:
                store.add_column(path, leaf)
        at = slice(None) if lanes is None else lanes
        store.push(
            leaves, lanes, real=real, restart=self._restart[at] & real, pending=reward is None
        )
        self._restart[at] &= np.logical_not(real)
        self._stopped[at] = False
        self._flush_if_due()

    def set_rewards(self, env_id: int, rewards: object) -> None:
        """Gives all the pending steps of one lane their ``rewards``, oldest first."""
        store, lane = self._lanes, int(lanes_of([whole("env_id", env_id, 0)], self.num_envs)[0])
        rows = np.flatnonzero(store.note("pending", store.counts)[:, lane])
        values = tensors_of({"rewards": rewards}, {}).get(("rewards",), torch.zeros(()))
        if values.shape[:1] != rows.shape:
            raise ValueError(
                f"Lane {lane} has {len(rows)} pending steps, but rewards has shape "
                f"{list(values.shape)}. Give one reward for each."
            )
        if not len(rows):
            return
        values = values.detach().float()
        values = values if values.shape[1:][-1:] == (1,) else values.unsqueeze(-1)
        if REWARD not in store.columns:
            store.add_column(REWARD, values)
        check_fits(REWARD, values, store.columns[REWARD], 1, 2)
        store.columns[REWARD][store.on_device(rows), lane] = values.to(store.device)
        store.notes["pending"][rows, lane] = False
        self._flush_if_due()

    def _ready(self) -> np.ndarray:
        """By lane, the steps before its first pending one."""
        counts = self._lanes.counts
        pending = self._lanes.note("pending", counts)
        return np.where(pending.any(0), pending.argmax(0), counts) if pending.any() else counts

    def _episode_marks(self, counts: np.ndarray) -> tuple[Leaves, Tensor, Tensor]:
        """The derived entries of the first ``counts`` steps, then the state after them."""
        store, rows = self._lanes, int(counts.max())
        done, _ = plain.endings(
            {path[-1]: store.columns[path][:rows] for path in (TERMINATED, TRUNCATED)}
        )
        mask, restart = self._real(counts), store.on_device(store.note("restart", counts))
        done = done & mask.unsqueeze(-1)
        start, waiting = plain.awaiting(done.squeeze(-1), mask, moved(self._waiting, store.device))
        start = start & mask | restart
        episodes = start.cumsum(0) + moved(self._episodes, store.device)
        ids = (episodes - 1) * self.num_envs + torch.arange(self.num_envs, device=store.device)
        start = start & ~restart if self._restarts_midway else start
        marks = {DONE: done, _MASK: mask, _IS_INIT: start.unsqueeze(-1), _IDS: ids.where(mask, -1)}
        return marks, waiting, episodes[-1]

    def _discard(self, counts: np.ndarray, waiting: Tensor, episodes: Tensor) -> None:
        self._lanes.drop(counts)
        self._waiting, self._episodes = waiting, episodes

    def _export(self, leaves: Leaves) -> TensorDictBase:
        lanes_first = {path: x.transpose(0, 1) for path, x in leaves.items()}
        return assemble(lanes_first, {}, lanes_first[_MASK].shape, self._lanes.device, timed=True)

    def _held(self) -> TensorDictBase:
        """Every step held, pending or not, perhaps as views."""
        counts = self._lanes.counts
        if not counts.any():
            return TensorDict({}, [self.num_envs, 0], names=[None, "time"])
        return self._export(self._lanes.read(counts, graphs=True) | self._episode_marks(counts)[0])

    def to_tensordict(self, flat: bool = False) -> TensorDictBase:
        """A copy of the steps held, as ``[num_envs, T]`` with the shorter lanes padded.

        Args:
            flat: give ``[steps]`` instead, the lanes end to end without padding, named "time".
        """
        store = self._lanes
        pending = store.note("pending", store.counts)
        if pending.any():
            waiting = np.flatnonzero(pending.any(0)).tolist()
            raise RuntimeError(
                f"{pending.sum()} steps are pending, in lanes {waiting}."
                " Give them their rewards with set_rewards first."
            )
        data = self._held()
        if not flat:
            return data.apply(
                lambda x: x.clone(memory_format=torch.contiguous_format), filter_empty=False
            )
        lanes, rows = np.nonzero(self._real(store.counts).cpu().numpy().T)
        if not len(rows):
            return TensorDict({}, [0], names=["time"])
        data = data[store.on_device(lanes), store.on_device(rows)]
        data.names = ["time"]
        return data

    def _flush_if_due(self) -> None:
        if self.buffer is None:
            return
        counts = self._lanes.counts
        self._stopped |= counts < counts.max() - max(_LONGEST_LEAD, 8 * self.flush_every)
        if counts[~self._stopped].min() >= self.flush_every:
            common = self._common()
            if common.max() >= self.flush_every:
                self._write(common)

    def _common(self) -> np.ndarray:
        """By lane, how many it has of the steps that are ready in all lanes that still step."""
        ready = self._ready()
        return ready.clip(max=ready[~self._stopped].min())

    def flush(self, pad: bool = False) -> None:
        """Writes the steps that all lanes have to the buffer now, and ends the rollout.

        Args:
            pad: write the other steps too, but for pending ones. The padding cuts the episodes of
                the shorter lanes there, so their last steps bootstrap.
        """
        if self.buffer is None:
            raise RuntimeError("flush needs Recorder(num_envs, buffer). Or use to_tensordict().")
        self._write(self._ready() if pad else self._common())
        self._in_rollout = False

    def _write(self, counts: np.ndarray) -> None:
        """Moves the first ``counts`` steps of each lane, in pieces that the buffer can take."""
        assert self.buffer is not None
        local = isinstance(self.buffer, ReplayBuffer) and compat.ray_actor(self.buffer) is None
        most = max(self.buffer.storage.max_size // self.num_envs, 1) if local else self.flush_every
        while counts.any():
            piece = counts.clip(max=most)
            self._write_piece(piece)
            counts = counts - piece

    def _write_piece(self, counts: np.ndarray) -> None:
        buffer = self.buffer
        assert buffer is not None
        marks, *after = self._episode_marks(counts)
        data = self._export(self._lanes.read(counts, graphs=False) | marks)
        if hasattr(type(buffer), "loader"):
            # Someone else's write in between must not pass for these lanes' past.
            alone = self._write_count in (None, buffer.write_count)
            buffer.extend(data, continues=alone, new_rollout=not (alone and self._in_rollout))
            self._write_count = buffer.write_count
        elif data.shape[1] == 1 and isinstance(buffer, TensorDictReplayBuffer):
            ReplayBuffer.extend(buffer, data.clone())  # Its own extend would write, then raise.
        else:
            buffer.extend(data.clone())
        self._in_rollout = True
        self._discard(counts, *after)

    def reset(self) -> None:
        """Forgets the steps held, without writing them. Every lane starts a new episode."""
        counts = self._lanes.counts
        if counts.any():
            self._discard(counts, *self._episode_marks(counts)[1:])
        end_episodes(self, slice(None))
        self._in_rollout = False

    def __add__(self, other: Recorder) -> Recorder:
        """A new recorder, with no buffer: this one's lanes, then ``other``'s, with distinct ids."""
        if not isinstance(other, Recorder):
            return NotImplemented
        own, others = self._lanes.columns, other._lanes.columns
        if own and others:
            check_keys(others.keys() - {REWARD}, own, [REWARD])
            for path in own.keys() & others.keys():
                check_fits(path, others[path], own[path], 2, 2)
        total = Recorder(self.num_envs + other.num_envs, flush_every=self.flush_every)
        total._lanes.device = (self if own else other)._lanes.device
        total._lanes.place(self._lanes, 0)
        total._lanes.place(other._lanes, self.num_envs)
        total._restarts_midway = self._restarts_midway or other._restarts_midway
        total._restart = np.concatenate([self._restart, other._restart])
        total._waiting = torch.cat([self._waiting.cpu(), other._waiting.cpu()])
        total._episodes = torch.cat([self._episodes.cpu(), other._episodes.cpu()])
        return total

    def state_dict(self) -> State:
        """The unwritten steps and the episode counters, without graphs and without the buffer."""
        store, rows = self._lanes, int(self._lanes.counts.max())
        return cloned(
            {
                **_FORMAT.header(),
                "device": str(store.device),
                "counts": torch.from_numpy(store.counts),
                "columns": [{"key": list(p), "data": x[:rows]} for p, x in store.columns.items()],
                "notes": {
                    name: torch.from_numpy(note[:rows]) for name, note in store.notes.items()
                },
                "restart": torch.from_numpy(self._restart),
                "waiting": self._waiting,
                "episodes": self._episodes,
                "in_rollout": self._in_rollout,
                "restarts_midway": self._restarts_midway,
                "write_count": self._write_count,
            }
        )

    def load_state_dict(self, state_dict: State) -> None:
        """Restores a ``state_dict`` of a recorder with as many lanes."""
        _FORMAT.check(state_dict)
        with well_formed():
            self._restore(cloned(state_dict))

    def _restore(self, state: State) -> None:
        if len(state["counts"]) != self.num_envs:
            raise ValueError(
                f"The checkpoint has {len(state['counts'])} lanes, but this recorder has "
                f"{self.num_envs}. Build it with the same num_envs."
            )
        rows = int(state["counts"].max())
        store = Lanes(self.num_envs, max(rows, 1))
        store.counts, store.device = state["counts"].cpu().numpy(), torch.device(state["device"])
        for name, note in state["notes"].items():
            store.notes[name][:rows] = note.cpu().numpy()
        for column in state["columns"]:
            path, data = tuple(column["key"]), column["data"]
            store.add_column(path, data.flatten(0, 1))
            store.columns[path][:rows] = data
        counts = {f"_{n}": state[n] for n in ("waiting", "episodes", "in_rollout", "write_count")}
        self._restarts_midway = state.get("restarts_midway", False)
        vars(self).update(counts, _lanes=store, _restart=state["restart"].cpu().numpy())

    def dumps(self, path: str | FilePath) -> None:
        """Saves ``state_dict`` into a folder, atomically."""
        files.save(path, self.state_dict())

    def loads(self, path: str | FilePath) -> None:
        """Loads what ``dumps`` saved."""
        self.load_state_dict(files.load(path, _FORMAT).state)

    def __reduce__(self) -> tuple[object, ...]:
        arguments = {"flush_every": self.flush_every, "state": self.state_dict()}
        return type(self), (self.num_envs, self.buffer), arguments

    def __setstate__(self, state: State) -> None:
        self.flush_every = state["flush_every"]
        self.load_state_dict(state["state"])


def held_steps(recorder: Recorder) -> TensorDictBase:
    """Every step held, pending or not, perhaps as views."""
    return recorder._held()


def pending_steps(recorder: Recorder) -> int:
    return int(recorder._lanes.note("pending", recorder._lanes.counts).sum())


def end_episodes(recorder: Recorder, lanes: np.ndarray | slice) -> None:
    """The environments of ``lanes`` were reset."""
    recorder._restart[lanes] = True


def restart_midway(recorder: Recorder) -> None:
    """For environments that cannot be reset: the first step, and one after a reset, is no start."""
    recorder._restarts_midway = True


def check_step(recorder: Recorder, values: dict[str, object]) -> None:
    """Raises if ``record_all`` would refuse these values."""
    given, known = recorder._checked(values, recorder.num_envs), recorder._lanes.columns
    if known:
        check_keys(given, known, [REWARD, TERMINATED, TRUNCATED, _MASK])


def record_all(
    recorder: Recorder,
    values: dict[str, object],
    reward: object,
    terminated: object,
    truncated: object,
    real: Tensor | np.ndarray | bool,
) -> None:
    """Records a step of every lane, masked where it is not ``real``."""
    recorder._record(values, reward, terminated, truncated, None, real)

"""``Recorder``, which builds trajectories from the steps of a hand-written environment loop.

A *lane* is the sequence of steps of one environment. Lanes may hold different numbers of steps,
because a call may step only some of them. A step is *pending* if its reward has not been given yet,
and *real* if it is not masked.

``Lanes`` stores the steps. ``lanes_of``, ``entries_of`` and ``outcomes_of`` convert the arguments
of ``Recorder.append`` to checked tensors under TorchRL's keys. The functions at the end of the file
give the rest of the package access to a recorder's private state.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path as FilePath

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from torchrl_traj import compat
from torchrl_traj.checks import integer
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.backends import require_binary
from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import DEFAULT_KEYS, Key, Path, path_of, show
from torchrl_traj.saving import files
from torchrl_traj.saving.state import Format, State, cloned, well_formed
from torchrl_traj.tensors import Leaves, assemble, check_fits, check_keys, moved, tensors_of


class Lanes:
    """Stores each lane's steps without gaps, in tensors that are allocated ahead and grow.

    Each entry has a column of shape ``[rows, lanes, ...]``, in which lane b uses the rows
    ``0:counts[b]``. The counts and the *notes*, which are bool flags for each step, decide where
    and when to write. They stay on the host, so that no step waits for a GPU.
    """

    # "real": the step is not masked. "restart": it is the first real step after a reset. "pending":
    # it has no reward yet.
    NOTES = ("real", "restart", "pending")

    def __init__(self, lanes: int, rows: int) -> None:
        self.counts = np.zeros(lanes, np.int64)
        self.notes = {name: np.zeros((rows, lanes), bool) for name in self.NOTES}
        self._all = np.arange(lanes)
        self.columns: Leaves = {}
        self.device = torch.device("cpu")
        # The columns are detached, so values with an autograd graph are also kept here, as (key,
        # rows, lanes, values).
        self.graphs: list[tuple[Path, np.ndarray, np.ndarray, Tensor]] = []

    def on_device(self, array: np.ndarray) -> Tensor:
        """Returns a copy of ``array`` as a tensor on the columns' device."""
        return moved(torch.from_numpy(array.copy()), self.device)

    def add_column(self, path: Path, like: Tensor) -> None:
        """Allocates a column of zeros for values with the dtype and trailing shape of ``like``."""
        shape = (*self.notes["real"].shape, *like.shape[1:])
        with torch.inference_mode(False):
            self.columns[path] = torch.zeros(shape, dtype=like.dtype, device=self.device)

    def reserve(self, rows: int) -> None:
        """Makes room for ``rows`` rows. If the storage must grow, it at least doubles."""
        have = len(self.notes["real"])
        if rows > have:
            more = max(rows - have, have)
            self.notes = {name: np.pad(x, ((0, more), (0, 0))) for name, x in self.notes.items()}
            with torch.inference_mode(False):
                for path, x in self.columns.items():
                    self.columns[path] = torch.cat([x, x.new_zeros(more, *x.shape[1:])])

    def push(self, leaves: Leaves, lanes: np.ndarray | None, **notes: np.ndarray | bool) -> None:
        """Appends one step to the lanes with the indices ``lanes``, or to all if that is None."""
        top = int(self.counts.max())
        self.reserve(top + 1)
        same_row = lanes is None and self.counts.min() == top
        chosen = slice(None) if lanes is None else lanes
        lanes, rows = self._all if lanes is None else lanes, self.counts[chosen].copy()
        where = top if same_row else (self.on_device(rows), self.on_device(lanes))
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
            self.notes[name][top if same_row else (rows, lanes)] = note
        self.counts[chosen] += 1

    def note(self, name: str, counts: np.ndarray) -> np.ndarray:
        """Returns a note for the first ``counts`` steps of each lane, as ``[max(counts), lanes]``.

        It is False beyond a lane's count.
        """
        rows = counts.max()
        return self.notes[name][:rows] & (np.arange(rows)[:, None] < counts)

    def read(self, counts: np.ndarray, graphs: bool) -> Leaves:
        """Returns the first ``counts`` steps of each lane, padded with zeros.

        The results may be views of the columns. With ``graphs``, values keep their autograd graphs,
        and ``counts`` must cover all steps that are held.
        """
        rows = int(counts.max())
        leaves = {path: column[:rows] for path, column in self.columns.items()}
        if counts.min() < rows:
            held = self.on_device(np.arange(rows)[:, None] < counts)
            leaves = {
                p: x.where(with_rank(held, x.ndim), x.new_zeros(())) for p, x in leaves.items()
            }
        if not graphs:
            return leaves
        for path in {entry[0] for entry in self.graphs}:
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
        if not left:
            return
        for path, rows, lanes, values in graphs:
            rows = rows - counts[lanes]
            kept = np.flatnonzero(rows >= 0)
            if kept.size:
                self.graphs.append((path, rows[kept], lanes[kept], values[self.on_device(kept)]))

    def place(self, other: Lanes, first: int) -> None:
        """Copies the steps of ``other`` into consecutive lanes, starting at lane ``first``."""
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
    """Validates ``env_ids``, and returns them as an array of lane indices."""
    ids = np.asarray(env_ids.cpu() if isinstance(env_ids, Tensor) else env_ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"env_ids must be a list of integers, got {env_ids!r}.")
    unknown = ids[(ids < 0) | (ids >= num_envs)]
    if unknown.size:
        raise ValueError(
            f"Unknown env_ids {unknown.tolist()}: this recorder's ids run from 0 to {num_envs - 1}."
        )
    if len(set(ids.tolist())) < len(ids):
        raise ValueError(
            f"env_ids {ids.tolist()} has repeated ids, but one call to append records one step for "
            "each environment. Call append once for each step."
        )
    return ids.astype(np.int64)


def entries_of(values: Mapping[str, object], known: Mapping[Path, Tensor], count: int) -> Leaves:
    """Converts named values to ``[count, ...]`` tensors. ``next_x`` goes to ``("next", "x")``."""
    if clashes := _RESERVED.intersection(values):
        raise ValueError(
            f"The extra {min(clashes)!r} clashes with an entry that the recorder writes itself. "
            "Pass it under another name."
        )
    keyed: dict[Key, object] = {
        ("next", name[5:]) if name.startswith("next_") else name: value
        for name, value in values.items()
    }
    leaves = tensors_of(keyed, known)
    for path, leaf in leaves.items():
        if not leaf.ndim or leaf.shape[0] != count:
            raise ValueError(
                f"{show(path)} has shape {list(leaf.shape)}, but its leading dim must be {count}, "
                "with one row for each environment. That is num_envs, or len(env_ids) if env_ids "
                "is given."
            )
    return leaves


def outcomes_of(reward: object, terminated: object, truncated: object, count: int) -> Leaves:
    """Returns a float32 reward and bool end flags under "next", each with a last dim of size 1.

    A ``reward`` of None is left out. A ``truncated`` of None becomes all False.
    """
    if terminated is None:
        raise TypeError("terminated must be given, with one flag for each environment.")
    leaves = entries_of(
        {"reward": reward, "terminated": terminated, "truncated": truncated}, {}, count
    )
    if truncated is None:
        leaves["truncated",] = torch.zeros_like(leaves["terminated",])
    outcomes: Leaves = {}
    for path, leaf in leaves.items():
        if len(path) > 1:
            raise ValueError(
                f"{path[0]} is a dictionary, but it must be a tensor, array or list with one entry "
                f"for each of {count} environments."
            )
        if path != ("reward",) and leaf.numel() != count:
            raise ValueError(
                f"{path[0]} has shape {list(leaf.shape)}, but it must have one entry for each of "
                f"{count} environments."
            )
        leaf = leaf.detach() if leaf.requires_grad else leaf
        if path != ("reward",):
            require_binary(path[0], leaf)
        leaf = leaf.float() if path == ("reward",) else leaf.bool()
        outcomes["next", path[0]] = leaf if leaf.shape[1:][-1:] == (1,) else leaf.unsqueeze(-1)
    return outcomes


_FORMAT = Format("torchrl_traj.Recorder", version=1)
# A lane counts as stopped once it is this many steps behind another, or ``8 * flush_every`` steps
# if that is more. Writes to the buffer do not wait for a stopped lane.
_LONGEST_LEAD = 256
_MASK, _IS_INIT, _IDS = [path_of(DEFAULT_KEYS, field) for field in ("mask", "is_init", "traj_ids")]


class Recorder:
    """Collects the steps of ``num_envs`` environments from a hand-written loop.

    Its output has TorchRL's keys. The reward is float32 and the end flags are bool, each of shape
    ``[B, T, 1]``. It also adds the mask, ``is_init``, and trajectory ids. The ids stay unique
    across environments, flushes and resets, and are -1 on padding. ``len(recorder)`` is the number
    of unmasked steps that it holds.

    Args:
        num_envs: the number of environments.
        buffer: a replay buffer. If it is given, steps move there once every environment has reached
            them, and successive writes form one growing rollout. An environment that falls hundreds
            of steps behind the others is padded until it steps again.
        flush_every: how many steps of each environment to gather for one write to ``buffer``.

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
        self.num_envs = integer("num_envs", num_envs)
        self.flush_every = integer("flush_every", flush_every)
        if buffer is not None and not hasattr(buffer, "extend"):
            raise TypeError(f"buffer must be a replay buffer, got {type(buffer).__name__}.")
        self.buffer = buffer
        self._lanes = Lanes(self.num_envs, min(self.flush_every, 32))
        # True where the lane's next real step follows a reset.
        self._restart = np.ones(self.num_envs, bool)
        # Each lane's state just before its oldest held step: whether its next real step starts an
        # episode, and how many episodes it has begun.
        self._waiting = torch.ones(self.num_envs, dtype=torch.bool)
        self._episodes = torch.zeros(self.num_envs, dtype=torch.int64)
        # True for lanes so far behind that writes to the buffer do not wait for them.
        self._stopped = np.zeros(self.num_envs, bool)
        # If True, the first step after a reset gets a new trajectory id, but is not ``is_init``.
        self._restarts_midway = False
        self._in_rollout = False  # Whether the next write continues the last write's rollout.
        # The buffer's ``write_count`` after this recorder's last write.
        self._write_count: int | None = None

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
        """Returns a mask of the real steps among the first ``counts`` steps of each lane.

        A mask that came from a GPU is stored as a column, not as a note, so both are combined.
        """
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
        """Records a copy of one step. If the step is refused, the recorder is left unchanged.

        Each value is a tensor, an array or a list, with a leading dim of ``num_envs``.
        Observations, actions and extras may also be nested dicts of those.

        Args:
            observation: the observation on which the action was chosen.
            action: the action that was taken.
            reward: the reward, or None if it is not known yet. The step is then pending until
                :meth:`set_rewards` gives it one.
            next_observation: the observation after the step. At an episode's end, this must be the
                true final observation, not the first one of the next episode.
            terminated: for each environment, whether the episode reached a terminal state.
            truncated: for each environment, whether the episode was cut short, as by a time limit.
                None means that none was.
            env_ids: the indices of the environments that stepped, if not all did. The leading dim
                of each value is then ``len(env_ids)``.
            **extras: further values to record, with the same names at every step. A name ``next_x``
                is stored as ``("next", "x")``. Extras keep their autograd graph in
                :meth:`to_tensordict`.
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
        """Converts ``values`` to tensors, and checks each against its column if that exists."""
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
        """Checks and stores one step of ``lanes``, or of all lanes, and flushes if that is due."""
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
        """Sets the rewards of all pending steps of one environment.

        Args:
            env_id: the index of the environment.
            rewards: one reward for each of its steps that was appended with ``reward=None`` and is
                still pending, oldest first.
        """
        store, lane = self._lanes, int(lanes_of([integer("env_id", env_id, 0)], self.num_envs)[0])
        rows = np.flatnonzero(store.note("pending", store.counts)[:, lane])
        values = tensors_of({"rewards": rewards}, {}).get(("rewards",), torch.zeros(()))
        if values.shape[:1] != rows.shape:
            raise ValueError(
                f"Environment {lane} has {len(rows)} pending steps, but rewards has shape "
                f"{list(values.shape)}. Give one reward for each step that was appended with "
                "reward=None."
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
        """Returns, for each lane, the number of steps before its first pending one."""
        counts = self._lanes.counts
        pending = self._lanes.note("pending", counts)
        return np.where(pending.any(0), pending.argmax(0), counts) if pending.any() else counts

    def _episode_marks(self, counts: np.ndarray) -> tuple[Leaves, Tensor, Tensor]:
        """Returns ``done``, mask, ``is_init`` and ids for each lane's first ``counts`` steps.

        It also returns the values that ``_waiting`` and ``_episodes`` have after those steps.
        """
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
        """Drops each lane's first ``counts`` steps, and stores the episode state after them."""
        self._lanes.drop(counts)
        self._waiting, self._episodes = waiting, episodes

    def _export(self, leaves: Leaves) -> TensorDictBase:
        """Builds a ``[lanes, T]`` TensorDict from ``[T, lanes]`` entries."""
        lanes_first = {path: x.transpose(0, 1) for path, x in leaves.items()}
        return assemble(lanes_first, {}, lanes_first[_MASK].shape, self._lanes.device, timed=True)

    def _held(self) -> TensorDictBase:
        """Returns all held steps, including pending ones. The entries may be views."""
        counts = self._lanes.counts
        if not counts.any():
            return TensorDict({}, [self.num_envs, 0], names=[None, "time"])
        return self._export(self._lanes.read(counts, graphs=True) | self._episode_marks(counts)[0])

    def to_tensordict(self, flat: bool = False) -> TensorDictBase:
        """Returns a copy of the held steps, as ``[num_envs, T]``.

        Environments with fewer steps are padded. It raises if any step still lacks its reward.

        Args:
            flat: if True, the result has shape ``[steps]`` instead, with the environments' steps
                end to end and no padding. Its dim is named "time".
        """
        store = self._lanes
        pending = store.note("pending", store.counts)
        if pending.any():
            waiting = np.flatnonzero(pending.any(0)).tolist()
            raise RuntimeError(
                f"{pending.sum()} steps are pending, in lanes {waiting}: those environments have "
                "steps that were appended with reward=None. Give them their rewards with "
                "set_rewards first."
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
        """Writes to the buffer once every active lane has ``flush_every`` ready steps."""
        if self.buffer is None:
            return
        counts = self._lanes.counts
        self._stopped |= counts < counts.max() - max(_LONGEST_LEAD, 8 * self.flush_every)
        if counts[~self._stopped].min() >= self.flush_every:
            common = self._common()
            if common.max() >= self.flush_every:
                self._write(common)

    def _common(self) -> np.ndarray:
        """Returns how many steps of each lane can be written without padding an active lane.

        That is the smallest number of ready steps among the lanes that have not stopped. A stopped
        lane may have fewer.
        """
        ready = self._ready()
        return ready.clip(max=ready[~self._stopped].min())

    def flush(self, pad: bool = False) -> None:
        """Writes the steps that every environment has reached to the buffer, and ends the rollout.

        Args:
            pad: if True, the remaining steps are written too, up to each environment's first
                pending step. Environments with fewer steps are padded. The padding cuts their
                episodes, so their last steps bootstrap.
        """
        if self.buffer is None:
            raise RuntimeError(
                "flush writes to a buffer, but this recorder has none. Build it as "
                "Recorder(num_envs, buffer), or read its steps with to_tensordict()."
            )
        self._write(self._ready() if pad else self._common())
        self._in_rollout = False

    def _write(self, counts: np.ndarray) -> None:
        """Moves each lane's first ``counts`` steps to the buffer, in pieces that fit into it."""
        assert self.buffer is not None
        local = isinstance(self.buffer, ReplayBuffer) and compat.ray_actor(self.buffer) is None
        most = max(self.buffer.storage.max_size // self.num_envs, 1) if local else self.flush_every
        while counts.any():
            piece = counts.clip(max=most)
            self._write_piece(piece)
            counts = counts - piece

    def _write_piece(self, counts: np.ndarray) -> None:
        """Writes each lane's first ``counts`` steps with one ``extend``, and then drops them."""
        buffer = self.buffer
        assert buffer is not None
        marks, *after = self._episode_marks(counts)
        data = self._export(self._lanes.read(counts, graphs=False) | marks)
        if hasattr(type(buffer), "loader"):
            # This is a ``TrajectoryBuffer``. If another writer has written to it since we did, our
            # steps must not be linked to that writer's.
            alone = self._write_count in (None, buffer.write_count)
            buffer.extend(data, continues=alone, new_rollout=not (alone and self._in_rollout))
            self._write_count = buffer.write_count
        elif data.shape[1] == 1 and isinstance(buffer, TensorDictReplayBuffer):
            # With a single time step, the subclass's ``extend`` would write and then raise.
            ReplayBuffer.extend(buffer, data.clone())
        else:
            buffer.extend(data.clone())
        self._in_rollout = True
        self._discard(counts, *after)

    def reset(self) -> None:
        """Discards the held steps without writing them. Every environment starts a new episode."""
        counts = self._lanes.counts
        if counts.any():
            self._discard(counts, *self._episode_marks(counts)[1:])
        end_episodes(self, slice(None))
        self._in_rollout = False

    def __add__(self, other: Recorder) -> Recorder:
        """Returns a new recorder with this one's environments followed by those of ``other``.

        Their trajectory ids are distinct. The new recorder has no buffer.

        Args:
            other: a recorder whose steps have the same keys and shapes.
        """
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
        """Returns a copy of the unwritten steps and the episode counters.

        It includes neither autograd graphs nor the buffer.
        """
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
        """Restores the unwritten steps and the episode counters.

        Args:
            state_dict: the result of :meth:`state_dict` of a recorder with the same ``num_envs``.
        """
        _FORMAT.check(state_dict)
        with well_formed():
            self._restore(cloned(state_dict))

    def _restore(self, state: State) -> None:
        if len(state["counts"]) != self.num_envs:
            raise ValueError(
                f"The checkpoint has {len(state['counts'])} lanes (environments), but this "
                f"recorder has {self.num_envs}. Build the recorder with the same num_envs as the "
                "saved one."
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
        """Saves the recorder's :meth:`state_dict` into a folder, atomically.

        Args:
            path: the folder to write.
        """
        files.save(path, self.state_dict())

    def loads(self, path: str | FilePath) -> None:
        """Restores the state that :meth:`dumps` saved.

        Args:
            path: the folder that :meth:`dumps` wrote.
        """
        self.load_state_dict(files.load(path, _FORMAT).state)

    def __reduce__(self) -> tuple[object, ...]:
        arguments = {"flush_every": self.flush_every, "state": self.state_dict()}
        return type(self), (self.num_envs, self.buffer), arguments

    def __setstate__(self, state: State) -> None:
        self.flush_every = state["flush_every"]
        self.load_state_dict(state["state"])


def held_steps(recorder: Recorder) -> TensorDictBase:
    """Returns all steps that a recorder holds, including pending ones. The entries may be views."""
    return recorder._held()


def pending_steps(recorder: Recorder) -> int:
    """Returns the number of held steps that have no reward yet."""
    return int(recorder._lanes.note("pending", recorder._lanes.counts).sum())


def end_episodes(recorder: Recorder, lanes: np.ndarray | slice) -> None:
    """Notes that ``lanes`` were reset, so that their next real steps begin new trajectories."""
    recorder._restart[lanes] = True


def restart_midway(recorder: Recorder) -> None:
    """Notes that the environments cannot be reset, so recording begins in mid-episode.

    The first step, and the first after each call to reset, gets a new trajectory id but is not
    marked ``is_init``.
    """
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
    """Records one step of every lane. The step is masked in the lanes where ``real`` is False."""
    recorder._record(values, reward, terminated, truncated, None, real)

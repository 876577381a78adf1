"""The writes of a ``TrajectoryBuffer``."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj import compat
from torchrl_traj.buffer._construction import check_foreign_write
from torchrl_traj.buffer._feedback import Feedback
from torchrl_traj.samplers import is_ours
from torchrl_traj.schema import Path, as_path, assemble, handing
from torchrl_traj.store import Write, pack, time_of_write, write_of


class Writing(Feedback):
    _pid: int  # of the process that built it

    def extend(
        self,
        data: TensorDictBase,
        *,
        continues: bool = True,
        new_rollout: bool = True,
        update_priority: bool | None = None,
    ) -> Tensor:
        """Stores a detached copy of ``[B, T]`` steps, and leaves ``data`` as it was.

        A dim named "time" is time wherever it stands; all other batch dims flatten into lanes.

        Args:
            data: the same lanes, keys and shapes as the first write's. Columns that ``refresh``
                made may be left out, and read NaN until they are scored.
            continues: False cuts the link from the steps before.
            new_rollout: False adds the steps to the newest rollout.
            update_priority: False ignores a ``td_error`` entry, as in TorchRL.

        Returns:
            The ``[T * B, 2]`` storage coordinates (row, lane) of the steps.
        """
        time_dim = time_of_write(data, self._store.settings.num_envs)
        return self._write(data, time_dim, continues, new_rollout, update_priority is not False)

    def add(self, data: TensorDictBase, *, continues: bool = True) -> Tensor:
        """Stores one ``[B]`` step of each lane, as part of the newest rollout. See ``extend``."""
        if (
            isinstance(data, TensorDictBase)
            and "time" in compat.dim_names(data)
            and data.numel() > 1
        ):
            raise ValueError(f'add takes one step, but {list(data.shape)} has "time". Use extend.')
        return self._write(data, None, continues, False, True)

    def _write(
        self,
        data: TensorDictBase,
        time_dim: int | None,
        continues: bool,
        new_rollout: bool,
        prioritize: bool,
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._write)(
                data, time_dim, continues, new_rollout, prioritize
            )
        write = self._through_transforms(write_of(data, time_dim))
        if write is None:
            return torch.zeros(0, 2, dtype=torch.long)
        if os.getpid() != self._pid:
            check_foreign_write(self)
        with self._store.locked():
            if self._store.now.has_episodes:
                self._store.make_room_for_flags(write)
            index = self._append(write, continues, new_rollout, prioritize)
            self._store.check_seam(write)
        return index

    def _through_transforms(self, write: Write) -> Write | None:
        """What the inverse of the buffer's transforms leaves of a write."""
        transform, settings = compat.parts(self)[1], self._store.settings
        if not compat.has_transforms(transform):
            return write
        # Copies, since a transform may work in place.
        leaves = {path: write.grid(path).transpose(0, 1).clone() for path in write.leaves}
        data = assemble(leaves, write.groups, (write.lanes, write.steps), None, timed=True)
        with handing(settings.keys, laid_out=True):
            data = transform.inv(data)
        return None if data is None else write_of(data, time_of_write(data, settings.num_envs))

    def _append(
        self,
        write: Write,
        continues: bool,
        new_rollout: bool,
        prioritize: bool = True,
        starts: Tensor | None = None,
        optional: Mapping[Path, bool] | None = None,
    ) -> Tensor:
        """``OwnStore.append`` under the lock, and then what samplers must be told."""
        store = self._store
        index = store.append(write, continues, new_rollout, starts, optional or {})
        if len(compat.attached(store.storage)) > 2 or not is_ours(compat.parts(self)[0]):
            self._announce(index)
        if prioritize and as_path(self.priority_key) in write.leaves:
            self._prioritize_write(write, index)
        return index

    @torch.compiler.disable
    def add_episodes(self, episodes: Iterable[TensorDictBase] | TensorDictBase) -> None:
        """Packs whole episodes into the lanes, as one rollout. They are linked to nothing.

        It streams, and holds the lock meanwhile. If an episode is refused, the error names its
        position, those before it are stored, and it and the later ones are not.

        Args:
            episodes: 1-D TensorDicts of any lengths, or one that the boundary rule splits. Without
                next observations, each step takes the following one's: a terminated last step
                repeats its own, and any other only serves the step before, which is then truncated.

        Example:
            >>> buffer = TrajectoryBuffer(100, num_envs=2)
            >>> buffer.add_episodes(rollout(lanes=1, steps=length)[0] for length in (5, 2, 2))
            >>> buffer.sizes, len(buffer)
            ([9], 10)
        """
        if os.getpid() != self._pid:
            check_foreign_write(self)
        with self._store.locked():
            pack(self._store, episodes, self._through_transforms, self._append)

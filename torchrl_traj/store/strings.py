"""The distinct texts of a ring's steps, each held once, for as long as a step has it."""

from __future__ import annotations

import errno
import json
import multiprocessing.util
import os
import pathlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.text import Strings, as_bytes, collision, from_bytes

_SCHEMA = """
    PRAGMA synchronous = OFF;
    PRAGMA journal_mode = TRUNCATE;
    CREATE TABLE IF NOT EXISTS strings (number INTEGER PRIMARY KEY, last INTEGER, text BLOB);
    CREATE INDEX IF NOT EXISTS by_last ON strings (last);
"""
_INSERT = """
    INSERT INTO strings VALUES (:number, :last, :text)
    ON CONFLICT (number) DO UPDATE SET last = max(last, :last)
"""
_SELECT = "SELECT number, text FROM strings WHERE number IN (SELECT value FROM json_each(?))"


class Entry(NamedTuple):
    number: int
    last: int  # the serial of the newest row that has it
    text: bytes


class StringTable:
    """An SQLite table: private, or in a ``folder`` that processes share. Use it under a lock."""

    def __init__(self, folder: pathlib.Path | None, on_disk: bool) -> None:
        self._folder = folder
        self._private_place = "" if on_disk else ":memory:"  # To SQLite, "" is a nameless file.
        self._connections: dict[int, sqlite3.Connection] = {}

    @property
    def _database(self) -> sqlite3.Connection:
        # A fork must neither use nor close its parent's connection to a shared file.
        owner = os.getpid() if self._folder else 0
        if owner not in self._connections:
            place = self._folder / "ring.strings" if self._folder else self._private_place
            with _as_shortage():
                connection = sqlite3.connect(place, check_same_thread=False)
                multiprocessing.util.Finalize(self, connection.close)
                connection.executescript(_SCHEMA)
            self._connections[owner] = connection
        return self._connections[owner]

    def read(self, numbers: Iterable[int]) -> Strings:
        """A number that no held step has reads "": only masked steps can ask for one."""
        strings = dict.fromkeys(numbers, "")
        found = self._database.execute(_SELECT, (json.dumps(list(strings)),))
        return strings | {number: from_bytes(text) for number, text in found}

    def _find(self, number: int) -> str | None:
        found = self._database.execute("SELECT text FROM strings WHERE number = ?", (number,))
        return next((from_bytes(text) for (text,) in found), None)

    def note(self, numbers: Tensor, strings: Strings, serial: int) -> None:
        """Keeps the texts of ``[steps, ...]`` numbers, whose first row has that ``serial``."""
        newest_first = numbers.cpu().reshape(len(numbers), -1).numpy()[::-1]
        distinct, places = np.unique(newest_first, return_index=True)
        lasts = serial + len(numbers) - 1 - places // newest_first.shape[1]
        entries = []
        for number, last in zip(distinct.tolist(), lasts.tolist()):
            if not number:
                continue
            if (held := self._find(number)) not in (None, strings[number]):
                raise collision(str(held), strings[number])
            entries.append(Entry(number, last, as_bytes(strings[number])))
        self.add(entries)

    def add(self, entries: Iterable[Entry]) -> None:
        with _as_shortage(), self._database as database:
            database.executemany(_INSERT, map(Entry._asdict, entries))

    def entries(self) -> list[Entry]:
        return list(map(Entry._make, self._database.execute("SELECT * FROM strings")))

    # Texts that are no longer needed do no harm, so on a full disk these two leave them.

    def release(self, serial: int) -> None:
        """Frees the texts that only rows before that ``serial`` have."""
        with suppress(OSError), _as_shortage(), self._database as database:
            database.execute("DELETE FROM strings WHERE last < ?", (serial,))

    def keep_only(self, entries: Iterable[Entry]) -> None:
        """Frees all texts but these, which it has already."""
        with suppress(OSError), _as_shortage(), self._database as database:
            database.execute("DELETE FROM strings")
            database.executemany(_INSERT, map(Entry._asdict, entries))


@contextmanager
def _as_shortage() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OSError(
            errno.ENOSPC,
            f"The buffer's texts could not be stored ({error}). Free some space in the temporary "
            "folder, or set TMPDIR to another.",
        ) from error


def saved_strings(entries: list[Entry]) -> dict[str, Tensor]:
    joined = np.frombuffer(b"".join(entry.text for entry in entries), np.uint8)
    integers = {
        "numbers": [entry.number for entry in entries],
        "last": [entry.last for entry in entries],
        "sizes": [len(entry.text) for entry in entries],
    }
    saved = {name: torch.tensor(x, dtype=torch.int64, device="cpu") for name, x in integers.items()}
    return saved | {"bytes": torch.from_numpy(joined.copy())}


def loaded_strings(saved: dict[str, Tensor]) -> Iterator[Entry]:
    joined, numbers, lasts, sizes = (
        saved[name].cpu().numpy() for name in ("bytes", "numbers", "last", "sizes")
    )
    if sizes.sum() != len(joined) or not len(numbers) == len(lasts) == len(sizes):
        raise TypeError("its texts contradict their sizes")
    start = 0
    for number, last, size in zip(numbers, lasts, sizes):
        yield Entry(int(number), int(last), joined[start : start + size].tobytes())
        start += size

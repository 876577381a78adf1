"""Stores the strings of a buffer's text columns, each once, for as long as a step has it.

The columns themselves hold a hash of each string, called its *number*. A row's *serial* is the
count of all rows that were written before it.
"""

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
    """One row of the table of strings."""

    number: int
    last: int  # It is the serial of the newest row that has this text.
    text: bytes


class StringTable:
    """An SQLite table of strings by number. Use it only while the store is locked.

    It lies in the ``folder`` that processes share, or is private to this process if that is None.
    """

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
        """Returns the string of each number, or "" for one that the table lacks.

        Only masked steps can have such a number.
        """
        strings = dict.fromkeys(numbers, "")
        found = self._database.execute(_SELECT, (json.dumps(list(strings)),))
        return strings | {number: from_bytes(text) for number, text in found}

    def _find(self, number: int) -> str | None:
        found = self._database.execute("SELECT text FROM strings WHERE number = ?", (number,))
        return next((from_bytes(text) for (text,) in found), None)

    def note(self, numbers: Tensor, strings: Strings, serial: int) -> None:
        """Stores the strings of ``[steps, ...]`` numbers, whose first row has that ``serial``.

        It raises if two different strings have the same number.
        """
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

    def release(self, serial: int) -> None:
        """Deletes the strings that only rows before that ``serial`` have.

        On a full disk it leaves them, since strings that no step has do no harm.
        """
        with suppress(OSError), _as_shortage(), self._database as database:
            database.execute("DELETE FROM strings WHERE last < ?", (serial,))

    def keep_only(self, entries: Iterable[Entry]) -> None:
        """Deletes all strings but these, which the table already has.

        On a full disk it leaves the others, since strings that no step has do no harm.
        """
        with suppress(OSError), _as_shortage(), self._database as database:
            database.execute("DELETE FROM strings")
            database.executemany(_INSERT, map(Entry._asdict, entries))


@contextmanager
def _as_shortage() -> Iterator[None]:
    """Turns an SQLite failure into the ``OSError`` of a full disk, which callers may retry."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OSError(
            errno.ENOSPC,
            f"The buffer's texts could not be stored ({error}). Free some space in the temporary "
            "folder, or set TMPDIR to another.",
        ) from error


def saved_strings(entries: list[Entry]) -> dict[str, Tensor]:
    """Packs the entries into tensors, for a checkpoint."""
    joined = np.frombuffer(b"".join(entry.text for entry in entries), np.uint8)
    integers = {
        "numbers": [entry.number for entry in entries],
        "last": [entry.last for entry in entries],
        "sizes": [len(entry.text) for entry in entries],
    }
    saved = {name: torch.tensor(x, dtype=torch.int64, device="cpu") for name, x in integers.items()}
    return saved | {"bytes": torch.from_numpy(joined.copy())}


def loaded_strings(saved: dict[str, Tensor]) -> Iterator[Entry]:
    """Yields the entries that ``saved_strings`` packed."""
    joined, numbers, lasts, sizes = (
        saved[name].cpu().numpy() for name in ("bytes", "numbers", "last", "sizes")
    )
    if sizes.sum() != len(joined) or not len(numbers) == len(lasts) == len(sizes):
        raise TypeError("its texts contradict their sizes")
    start = 0
    for number, last, size in zip(numbers, lasts, sizes):
        yield Entry(int(number), int(last), joined[start : start + size].tobytes())
        start += size

"""Sharing a kernel's work among short-lived threads."""

from __future__ import annotations

import threading
from collections.abc import Callable


def shares(total: int, parts: int, multiple: int) -> list[tuple[int, int]]:
    """``range(total)`` as up to ``parts`` (start, stop), each starting at a ``multiple``."""
    size = -(-total // (parts * multiple)) * multiple
    return [(start, min(start + size, total)) for start in range(0, total, size)]


def in_threads(kernel: Callable[..., object], calls: list[tuple[object, ...]]) -> None:
    """Runs the calls side by side. No pool outlives them, so forks and other callers are safe."""
    errors: list[BaseException] = []

    def work(arguments: tuple[object, ...]) -> None:
        try:
            kernel(*arguments)
        except BaseException as error:
            errors.append(error)

    helpers = [threading.Thread(target=work, args=(call,)) for call in calls[1:]]
    for helper in helpers:
        helper.start()
    work(calls[0])
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]

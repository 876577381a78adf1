"""Checks that a buffer's capacity fits in memory before it is allocated."""

from __future__ import annotations

import pathlib

import torch


def _numbers(file: str) -> dict[str, int]:
    """Parses a file of ``name: number`` lines, such as ``/proc/meminfo``."""
    lines = [line.split() for line in pathlib.Path(file).read_text().splitlines()]
    return {words[0].rstrip(":"): int(words[1]) for words in lines}


def _available(device: torch.device) -> int | None:
    """Returns how many bytes can be allocated on the device, or None if that is unknown."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu" or not pathlib.Path("/proc/meminfo").exists():
        return None
    info = _numbers("/proc/meminfo")
    limits = [1024 * (info.get("MemAvailable", info["MemTotal"]) + info.get("SwapFree", 0))]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # A container has its own limit.
        file = pathlib.Path("/sys/fs/cgroup", name)
        if file.exists() and file.read_text().strip().isdigit():
            limits.append(int(file.read_text()))
    return min(limits)


def check_room(steps: int, step_bytes: int, device: torch.device) -> None:
    """Raises ``MemoryError`` if the steps cannot fit on the device.

    Otherwise the allocation could succeed, and the system would kill the process as the buffer
    fills.
    """
    needed, available = steps * step_bytes, _available(device)
    if available is not None and needed > available:
        raise MemoryError(
            f"A capacity of {steps} steps of {step_bytes} bytes needs {needed} bytes "
            f"({needed / 2**30:.1f} GiB), but {device} has {available / 2**30:.1f} GiB of memory "
            "free. Lower capacity, or keep the steps in a memmap on disk with "
            f"storage=LazyMemmapStorage({steps}, ndim=2)."
        )

"""Compiling each Triton launch for a GPU, running it here, and counting what it does."""

from __future__ import annotations

import functools
import math
import os
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from .arithmetic import TYPES, Array
from .block import Block, Code
from .errors import Fault, Race
from .memory import Access, Memory, find_race
from .ptx import parse

_storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


@dataclass
class Report:
    """One launch. The counts are of the blocks that ran, and of global memory."""

    name: str
    grid: tuple[int, ...]
    warps: int  # in a block
    compiled: Any = field(repr=False)  # Triton's CompiledKernel
    seconds: float = 0.0  # of CPU time, which emulating it took
    blocks: int = 0
    instructions: int = 0  # of PTX, summed over warps
    sectors: int = 0  # of 32 bytes, summed over the requests of warps
    useful_bytes: int = 0  # distinct within each request
    widths: Counter[str] = field(default_factory=Counter)  # requests, by kind and bytes a thread

    def count(self, log: list[Access]) -> None:
        for x in log:
            size, warps = x.old.shape[1], x.threads.astype(np.int64) >> 5
            keys = set((x.addresses | warps << 56).tolist())
            self.useful_bytes += size * len(keys)
            self.sectors += len({key >> 5 for key in keys})
            self.widths[f"{'ld' if x.new is None else 'st'}{size}"] += len(set(warps.tolist()))

    def __str__(self) -> str:
        return (
            f"{self.name}: grid {self.grid} of {self.warps} warps, "
            f"{self.instructions / max(self.blocks * self.warps, 1):.0f} instructions a warp, "
            f"{self.sectors} sectors for {self.useful_bytes} bytes in {self.blocks} blocks"
        )


@functools.cache
def _code(ptx: str) -> Code:
    return Code(parse(ptx))


def _bits(value: Any, kind: str) -> Array:
    value = value.data_ptr() if isinstance(value, torch.Tensor) else value
    x = np.array([value]).astype(TYPES[kind])
    return x.view(f"u{x.itemsize}")


def _run(report: Report, arguments: Sequence[Any], order: Sequence[int]) -> None:
    start = time.process_time()
    code, (width, height, depth) = _code(report.compiled.asm["ptx"]), report.grid
    if width >= 1 << 31 or max(height, depth) >= 1 << 16:
        raise Fault(f"the grid {report.grid} is too large")
    threads, parameters = code.program.threads, code.program.parameters
    given = {name: np.full(threads, place) for place, name in enumerate(parameters)}
    given["%tid.x"] = np.arange(threads, dtype=np.uint32)
    typed = zip([*arguments, 0, 0], parameters.values(), strict=True)  # Triton adds two addresses.
    bits = np.concatenate([_bits(value, kind) for value, kind in typed], dtype=np.uint64)
    memory = Memory((x.data_ptr(), x.data_ptr() + x.nbytes()) for x in list(_storages.values()))
    for number in order:
        place = number % width, number // width % height, number // width // height
        special = {"global_smem": 0}
        for axis, at, size in zip("xyz", place, report.grid):
            special |= {f"%ctaid.{axis}": at, f"%nctaid.{axis}": size}
        given |= {name: np.full(threads, value, np.uint32) for name, value in special.items()}
        block = Block(number, given, bits, memory, report.compiled.metadata.shared)
        with np.errstate(all="ignore"):
            code.run(block)
        report.blocks += 1
        report.instructions += block.instructions
    report.count(memory.log)
    if race := find_race(memory.log, "global", 1):
        raise Race(f"{report.name}: {race}")
    report.seconds = time.process_time() - start


@contextmanager
def emulate(reverse: bool = False, architecture: int = 90) -> Iterator[list[Report]]:
    """Emulates every Triton launch inside, and gives the list that their reports are added to.

    Args:
        reverse: run the last block first.
        architecture: the compute capability to compile for.
    """
    if not isinstance(triton.language.sum, triton.JITFunction):
        raise RuntimeError("Triton was imported with TRITON_INTERPRET=1, so it cannot compile.")
    reports: list[Report] = []
    compile_only, data_ptr = triton.JITFunction.run, torch.Tensor.data_ptr

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        compiled = compile_only(kernel, *args, grid=grid, warmup=True, **kwargs)
        if not warmup:
            values = dict(zip(kernel.arg_names, args)) | kwargs
            grid = (*(grid(values) if callable(grid) else grid), 1, 1)[:3]
            reports.append(Report(compiled.name, grid, compiled.metadata.num_warps, compiled))
            order = range(math.prod(grid))
            names = [name for name, kind in compiled.src.signature.items() if kind != "constexpr"]
            _run(reports[-1], [values[name] for name in names], order[:: -1 if reverse else 1])
        return compiled

    def noted_data_ptr(tensor: torch.Tensor) -> int:
        """A kernel may touch a storage only if its address was asked for, and it is alive."""
        if address := data_ptr(tensor):
            storage = tensor.untyped_storage()
            _storages[id(storage)] = storage
        return address

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,  # Triton keeps compiled kernels by device.
        get_current_stream=lambda device: 0,
    )
    with (
        # The library takes CPU tensors if the variable is set at all, and Triton compiles at 0.
        patch.dict(os.environ, TRITON_INTERPRET="0", TORCHRL_TRAJ_BACKEND="triton"),
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(triton.JITFunction, "run", run),
        patch.object(torch.Tensor, "data_ptr", noted_data_ptr),
    ):
        yield reports

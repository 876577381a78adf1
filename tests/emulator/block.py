"""Running one block. A register holds the bits of all threads, and is never changed in place."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .arithmetic import TYPES, Array, operation
from .errors import Fault, Race, Unsupported
from .memory import Access, Memory, find_race
from .ptx import Instruction, Program, ranks

Step = Callable[["Block", Array | None], None]  # The mask is None when all threads take part.
_MOST_STEPS = 20_000_000
_JUMPS = "bra", "bra.uni", "ret"
_WIDTHS = {"%p": "pred", "%rs": "b16", "%r": "b32", "%rd": "b64", "tmp": "b32"}
_MOVE = r"(ld|st)\.(global|shared)(::cta)?(\.v[24])?\.b\d+"


@functools.cache
def _register_type(name: str) -> np.dtype[Any]:
    if name.rstrip("0123456789") not in _WIDTHS:
        raise Unsupported(name)
    return TYPES[_WIDTHS[name.rstrip("0123456789")]]


class Registers(dict[str, Array]):
    def __missing__(self, name: str) -> Array:
        """An immediate, or a register that was never written and so holds rubbish."""
        if name[0] in "%t":
            value = np.array(0xA5A5A5A5A5A5A5A5).astype(_register_type(name))
        else:
            digits = re.sub("^0[fd]", "0x", name.rstrip("U"))
            value = np.array(int(digits, 0) % (1 << 64), np.uint64)
        return self.setdefault(name, np.full(self["%tid.x"].shape, value))


class Block:
    def __init__(
        self, number: int, given: dict[str, Array], arguments: Array, memory: Memory, shared: int
    ) -> None:
        """``given`` has the special registers, and each parameter's place in ``arguments``."""
        self.number, self.registers, self.threads = number, Registers(given), given["%tid.x"]
        own = Memory([(0, shared)], np.full(shared, 0xA5, np.uint8))
        self.arguments, self.spaces = arguments, {"global": memory, "shared": own}
        self.phase = self.instructions = 0

    def get(self, name: str, dtype: np.dtype[Any]) -> Array:
        x = self.registers[name]
        if x.itemsize != dtype.itemsize:
            x = x.astype(dtype if dtype.kind != "f" else f"u{dtype.itemsize}")
        return x.view(dtype)

    def put(self, name: str, x: Array, mask: Array | None) -> None:
        dtype = _register_type(name)
        x = x.view(dtype) if x.itemsize == dtype.itemsize else x.astype(dtype)
        self.registers[name] = x if mask is None else np.where(mask, x, self.registers[name])

    def access(
        self, space: str, address: str, size: int, new: Array | None, mask: Array | None, line: str
    ) -> tuple[Array, Array]:
        """Loads or stores. Gives the places, and the bytes that were there."""
        base, _, offset = address[1:-1].partition("+")
        threads = self.threads if mask is None else self.threads[mask]
        addresses = self.registers[base][threads].astype(np.int64) + int(offset or 0)
        memory = self.spaces[space]
        places = memory.places(addresses, size)
        old = memory[places]
        if new is not None:
            memory[places] = new = new[threads]
        memory.log.append(Access(line, self.number, self.phase, threads, addresses, old, new))
        return places, old


def _step(instruction: Instruction) -> Step:
    _, opcode, operands, line = instruction
    parts = opcode.replace("::cta", "").split(".")
    dtype = TYPES.get(parts[-1], TYPES["b32"])
    vector = next((x[1:-1].split(",") for x in operands if x[0] == "{"), None)

    def move(block: Block, mask: Array | None) -> None:
        names = vector or [operands[parts[0] == "st"]]
        size = len(names) * dtype.itemsize
        if parts[0] == "st":
            new = np.stack([block.get(name, dtype) for name in names], 1).view(np.uint8)
            block.access(parts[1], operands[0], size, new, mask, line)
            return
        values = np.zeros((len(names), len(block.threads)), dtype)
        old = block.access(parts[1], operands[1], size, None, mask, line)[1]
        values[:, slice(None) if mask is None else mask] = old.view(dtype).T
        for name, value in zip(names, values):
            block.put(name, value, mask)

    def matrices(block: Block, mask: Array | None) -> None:
        """Eight threads address the rows of each 8 by 8 matrix, and 32 hold its entries."""
        assert vector
        if mask is not None:
            raise Unsupported(f"{opcode} in part of a block")
        addressing, shape = block.threads & 31 < 8 * len(vector), (-1, len(vector), 8, 8)
        axes = (0, 1, 3, 2) if "trans" in parts else (0, 1, 2, 3)
        if parts[0] == "stmatrix":
            held = np.stack([block.get(x, TYPES["b32"]).reshape(-1, 32) for x in vector], 1)
            new = np.zeros((len(block.threads), 8), dtype)
            new[addressing] = held.view(dtype).reshape(shape).transpose(axes).reshape(-1, 8)
            block.access("shared", operands[0], 16, new.view(np.uint8), addressing, line)
            return
        rows = block.access("shared", operands[1], 16, None, addressing, line)[1].view(dtype)
        for name, x in zip(vector, rows.reshape(shape).transpose(axes).swapaxes(0, 1)):
            block.put(name, x.ravel().view(np.uint32), None)

    def atomic(block: Block, mask: Array | None) -> None:
        *result, address, value = operands  # ``red`` has no result.
        places = block.access("global", address, dtype.itemsize, None, mask, line)[0]
        memory, found = block.spaces["global"], np.zeros(len(block.threads), dtype)
        combine = {"add": np.add, "max": np.maximum}[parts[4]]
        for thread, at in zip(block.threads if mask is None else block.threads[mask], places):
            found[thread] = memory[at].view(dtype)[0]
            memory[at] = combine(found, block.get(value, dtype))[thread, None].view(np.uint8)
        for name in result:
            block.put(name, found, mask)

    def pack(block: Block, mask: Array | None) -> None:
        assert vector
        piece = np.dtype(f"u{dtype.itemsize // len(vector)}")
        if operands[0][0] == "{":
            for name, x in zip(vector, block.get(operands[1], dtype)[:, None].view(piece).T):
                if name != "_":
                    block.put(name, x.copy(), mask)
        else:
            pieces = np.stack([block.get(name, piece) for name in vector], 1)
            block.put(operands[0], pieces.view(dtype)[:, 0], mask)

    def shuffle(block: Block, mask: Array | None) -> None:
        lane, by = block.threads & 31, block.get(operands[2], dtype) & 31
        up = np.where(lane >= by, lane - by, lane)
        source = block.threads - lane + {"up": up, "bfly": lane ^ by, "idx": by}[parts[2]]
        block.put(operands[0], block.get(operands[1], dtype)[source], mask)

    def reduce(block: Block, mask: Array | None) -> None:
        if (block.get(operands[2], TYPES["s32"]) != -1).any():
            raise Unsupported(f"{opcode} over part of a warp")
        warps = block.get(operands[1], dtype).reshape(-1, 32)
        combine = {"min": np.minimum, "max": np.maximum, "add": np.add}[parts[2]]
        block.put(operands[0], combine.reduce(warps, 1, dtype).repeat(32), mask)

    def barrier(block: Block, mask: Array | None) -> None:
        block.phase += opcode == "bar.sync"

    def parameter(block: Block, mask: Array | None) -> None:
        values = block.arguments.take(block.registers[operands[1][1:-1]], mode="clip")
        block.put(operands[0], values.astype(dtype), mask)

    whole = f"{opcode} {','.join(operands)}"
    for pattern, step in (
        (rf"{_MOVE} .*", move),
        (r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16 .*", matrices),
        (r"ld\.param\.[bsu]\d+ \S+,\[%?\w+\]", parameter),
        (r"(atom|red)\.global\.gpu\.(acq_rel|relaxed)\.(add\.u|max\.s)(32|64) .*", atomic),
        (r"mov\.b(32|64) .*\{.*", pack),
        (r"shfl\.sync\.(up\.b32 [^|]*,0|(bfly|idx)\.b32 [^|]*,31),-1", shuffle),
        (r"redux\.sync\.(min|max|add)\.[su]32 .*", reduce),
        (r"bar\.sync 0|bar\.warp\.sync -1", barrier),
    ):
        if re.fullmatch(pattern, whole):
            return step
    function, types = operation(opcode)
    sources = list(zip(operands[1:], types, strict=True))
    return lambda b, mask: b.put(operands[0], function(*[b.get(*x) for x in sources]), mask)


class Code:
    """A program, ready to run. Making it raises on any instruction that is not supported."""

    def __init__(self, program: Program) -> None:
        self.program, self._ranks, self._joins = program, ranks(program), {*program.labels.values()}
        opcodes = [x.opcode for x in program.instructions]
        self._steps = [None if x.opcode in _JUMPS else _step(x) for x in program.instructions]
        # How many threads must reach each instruction together.
        self._needs = [
            program.threads if x == "bar.sync" else 32 if ".sync" in x else 1 for x in opcodes
        ]

    def _is_ready(self, at: int, mask: Array) -> bool:
        groups = mask.reshape(-1, self._needs[at])
        return bool((groups.any(1) == groups.all(1)).all())

    def run(self, block: Block) -> None:
        waiting = {0: np.ones(self.program.threads, bool)}
        while waiting:
            ready = [at for at, mask in waiting.items() if self._is_ready(at, mask)]
            if not ready:
                lines = [self.program.instructions[at].origin for at in waiting]
                raise Fault(f"only some threads reach a barrier or shuffle: {lines}")
            if block.instructions > _MOST_STEPS:
                raise Fault("the kernel does not seem to end")
            at = min(ready, key=self._ranks.__getitem__)
            for to, mask in self._advance(block, at, waiting.pop(at)):
                if mask.any():
                    waiting[to] = mask | waiting.get(to, False)
        if race := find_race(block.spaces["shared"].log, "shared", 32):
            raise Race(race)

    def _advance(self, block: Block, start: int, mask: Array) -> list[tuple[int, Array]]:
        """Runs some threads until they branch or must wait. Gives where they go on."""
        warps, active = int(mask.reshape(-1, 32).any(1).sum()), None if mask.all() else mask
        for at in range(start, len(self._steps)):
            if active is not None and at > start and (at in self._joins or self._needs[at] > 1):
                return [(at, mask)]
            guard, opcode, operands, line = self.program.instructions[at]
            block.instructions += warps
            on, step = active, self._steps[at]
            if guard:
                on = mask & (block.registers[guard.lstrip("!")] != (guard[0] == "!"))
            if step is None:
                on = mask if on is None else on
                taken = [] if opcode == "ret" else [(self.program.labels[operands[0]], on)]
                return [*taken, (at + 1, mask & ~on)]
            if not guard or on is None or on.any():
                try:
                    step(block, on)
                except Fault as fault:
                    raise Fault(f"{fault}: {opcode}, block {block.number}, {line}") from None
        raise Fault("the kernel runs past its end")

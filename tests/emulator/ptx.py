"""Parsing the PTX of one Triton kernel."""

from __future__ import annotations

import re
from pathlib import PurePath
from typing import NamedTuple

from .errors import Unsupported


class Instruction(NamedTuple):
    guard: str | None  # "%p1" or "!%p1"
    opcode: str
    operands: list[str]  # A vector keeps its braces, and an address its brackets.
    origin: str  # the file and line of the Triton source


class Program(NamedTuple):
    parameters: dict[str, str]  # types, by name
    threads: int
    instructions: list[Instruction]
    labels: dict[str, int]


def parse(text: str) -> Program:
    files = {n: PurePath(path).name for n, path in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', text)}
    text = re.sub(r"//.*", "", text.split(".section")[0])
    head, body = _without_jump_tables(text).split(".entry")[1].split("{", 1)
    parameters = {name: kind for kind, name in re.findall(r"\.param \.(\w+).* (\w+)", head)}
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    origin = "?"
    for line in re.split(r"[;\n]", body[: body.rindex("}")]):
        line = line.strip().lstrip("{}").strip()
        if line.startswith(".loc") and line[4].isspace():
            _, file, number, *_ = line.split()
            origin = f"{files[file]}:{number}"
        elif line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif match := re.fullmatch(r"(?:@(\S+)\s+)?([a-z][\w.:]*)\s*(.*)", line):
            operands = re.findall(r"\{.*?\}|[^,]+", re.sub(r"\s", "", match[3]))
            instructions.append(Instruction(match[1], match[2], operands, origin))
        elif line and not line.startswith((".reg", ".local", ".pragma")):
            raise Unsupported(line)
    return Program(parameters, int(head.split(".reqntid")[1]), instructions, labels)


def _without_jump_tables(text: str) -> str:
    """Each indexed branch as a chain of comparisons, in a predicate that Triton never uses."""
    pattern = r"(\S+):\s*\.branchtargets([^;]*);"
    tables = {name: targets.split(",") for name, targets in re.findall(pattern, text)}

    def chain(match: re.Match[str]) -> str:
        *tested, last = [target.strip() for target in tables[match["table"]]]
        tests = [
            f"setp.eq.u32 %p0, {match['at']}, {i}; @%p0 bra {x};" for i, x in enumerate(tested)
        ]
        return "".join([*tests, f"bra {last};"])

    return re.sub(r"brx\.idx\s+(?P<at>\S+),\s*(?P<table>\S+);", chain, re.sub(pattern, "", text))


def ranks(program: Program) -> dict[int, int]:
    """Reverse postorder. Running the lowest rank first lets diverged threads meet again."""
    order: list[int] = []
    seen, stack = set(), [(0, False)]
    while stack:
        at, finished = stack.pop()
        if finished:
            order.append(at)
        elif at not in seen:
            seen.add(at)
            guard, opcode, operands, _ = program.instructions[at]
            stack.append((at, True))
            if guard or not opcode.startswith(("bra", "ret")):
                stack.append((at + 1, False))
            if opcode.startswith("bra"):
                stack.append((program.labels[operands[0]], False))
    return {at: -place for place, at in enumerate(order)}

"""Each family of kernels proves itself once, against plain PyTorch on a tiny ring.

They are tested without a card, so this catches a card or a Triton release on which they go wrong.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels._jobs import (
    PLACE,
    TAKEN,
    VALID,
    Copy,
    Drawer,
    Keeper,
    Note,
    Reader,
    Reading,
    Take,
    Writer,
)
from torchrl_traj.kernels._lottery import Lottery, Tree, Weigher
from torchrl_traj.kernels._ring import START, Head, Pool, Rule, Slicing

Maker = TypeVar("Maker", bound=Callable[..., object])

_ROWS, _LANES = 8, 2
_HEAD = Head(oldest=5, length=7, reach=1)
_passed: set[tuple[str, torch.device]] = set()


def trusted(make: Maker, job: str, device: torch.device) -> Maker:
    """``make``, if what it makes does ``job`` right on ``device``. Raises if not."""
    if (job, device) not in _passed:
        run, reference = {
            "draw": (_drawn, plain.Drawer),
            "lottery": (_picked, plain.Weigher),
            "read": (_read, plain.Reader),
            "write": (_written, plain.Writer),
        }[job]
        expected = run(reference, _rule(torch.device("cpu")))  # type: ignore[operator]
        for found, wanted in zip(run(make, _rule(device)), expected, strict=True):  # type: ignore[operator]
            if not torch.equal(found.cpu(), wanted):
                raise RuntimeError(f"its {job} kernels give wrong results on a test input")
        _passed.add((job, device))
    return make


def _rule(device: torch.device) -> Rule:
    cells = torch.arange(_ROWS * _LANES, device=device).unsqueeze(1)
    flags = {"done": cells % 7 == 3, "mask": (cells != 12).float(), "traj_ids": cells // 15}
    return Rule(_ROWS, _LANES, device, flags, (cells[:, 0] == 5).to(torch.uint8) * START, True)


def _numbers(rule: Rule) -> Tensor:
    return torch.arange(_ROWS * _LANES * 3, dtype=torch.float32, device=rule.device).view(-1, 3)


def _drawn(make: Callable[[Rule], Drawer], rule: Rule) -> list[Tensor]:
    """Whether draws are valid, and the slices of all valid windows."""
    drawer, results = make(rule), []
    for slicing in (Slicing(), Slicing(3, 1, pad=True, cross=True)):
        anchors, openings, _ = plain.all_windows(rule, _HEAD, slicing)
        valid = torch.cat([anchors * slicing.length, openings * 3 + 1, openings * 3 + 2])
        drawn = drawer.draw(_HEAD, slicing, 2, torch.Generator().manual_seed(0))
        results += [torch.isin(valid if drawn is None else drawn, valid).all()]
    return [*results, *drawer.lay_out(_HEAD, slicing, valid)]


def _picked(make: Callable[[Rule], Weigher], rule: Rule) -> list[Tensor]:
    weigher, tree = make(rule), Tree(_ROWS * _LANES, rule.device)
    lottery = Lottery(Slicing(3, 0, True, True), 1.0, 1.0, _numbers(rule).view(-1) + 1, tree)
    weigher.reweigh(_HEAD, lottery, torch.tensor([5, 13], device=rule.device), _ROWS)
    chances = torch.arange(1, 17, dtype=torch.float64, device=rule.device).view(2, 8) * 0.618 % 1
    windows, masses = weigher.pick(_HEAD, lottery, chances)
    return [tree.numbers.round(), windows, masses.round()]


def _read(make: Callable[[Reading], Reader], rule: Rule) -> list[Tensor]:
    x = _numbers(rule)
    takes = [Take((2, 3), x, -1, 2), Take((2, 3), x, 0, 2, at_end=True, following=-x)]
    notes = [Note((2,), PLACE), Note((1,), TAKEN), Note((), VALID)]
    steps = torch.arange(_ROWS * _LANES, device=rule.device)
    return make(Reading(rule, takes, notes, x, True, False))(_HEAD, steps, None, 3, 0.5, False)


def _written(make: Callable[[Rule, list[Copy]], Writer], rule: Rule) -> list[Tensor]:
    x, source = _numbers(rule), -_numbers(rule)[:6]
    writer = make(rule, [Copy(x, 3, 9)])
    index = writer([source], 6, 3, None, 2)
    kept = torch.ones(1, dtype=torch.bool, device=rule.device)
    if isinstance(writer, Keeper):  # Of the next entries, only that of cell 13 is no repeat.
        told = x[[14, 15, 0, 1, 2, 3]] + (torch.arange(6, device=rule.device) == 1).unsqueeze(1)
        pool, counter = Pool(index.new_zeros(16), x.new_zeros(6, 3), _LANES), index.new_zeros(1)
        writer.keep(Copy(x, 6, 3), told, pool, counter, 6, 3, False, 0)
        kept = (pool.entries[2:5] == told[[4, 5, 1]]).all() & (pool.slots[13] == 1) & (counter == 1)
    assert rule.marks is not None
    return [x, index, rule.marks, kept]

"""Compiles the kernels for one GPU architecture, without a GPU: ``python -m ... 80``.

It goes through the real launch code, so Triton specializes the arguments as it would on a card.
Each line of output names a kernel, and counts its vector and scalar loads and stores.
"""

import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchrl_traj.functional._problem import pose
from torchrl_traj.kernels import (
    GAE,
    RETRACE,
    RETURNS,
    VTRACE,
    Copy,
    Head,
    Lottery,
    Pool,
    Reading,
    Rule,
    Slicing,
    Take,
    Tree,
)
from torchrl_traj.kernels.gpu import _draw, _launch, _lottery, _read, _scan, _scan_kernels, _write


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class CompileOnly:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def compile_kernel(*args, **kwargs):
            compiled = self.kernel.warmup(*args, grid=grid, **kwargs)
            assert compiled.asm["cubin"]
            accesses = re.findall(r"\b(?:ld|st)\.global\S*", compiled.asm["ptx"])
            vectors = sum(".v" in access for access in accesses)
            print(self.kernel.__name__, vectors, len(accesses) - vectors)

        return compile_kernel


def solve(kind, operands, time_dim):
    _scan._Solver(pose(kind, operands, time_dim), operands)(operands, 1.0, 1.0)


def ring_kernels():
    """They take addresses, so one compilation serves every ring."""
    launcher, head, cpu = _launch.launcher, Head(0, 4), torch.device("cpu")
    for module in (_draw, _lottery, _read, _write):
        module.launcher = lambda kernel, *rest, **more: launcher(CompileOnly(kernel), *rest, **more)
    x, steps = torch.zeros(8, 3), torch.zeros(8, dtype=torch.long)
    rule = Rule(4, 2, cpu, {}, steps.byte(), False)
    drawer, writer = _draw.Drawer(rule), _write.Writer(rule, [Copy(x, 6, 3)])
    drawer.draw(head, Slicing(), 4, None)
    drawer.draw(head, Slicing(2), 4, None)
    drawer.lay_out(head, Slicing(2), steps)
    _read.Reader(Reading(rule, [Take((3,), x)], [], x, True, False))(
        head, steps, None, 1, 0.9, False
    )
    weigher, lottery = _lottery.Weigher(rule), Lottery(Slicing(2), 0.5, 0.5, x, Tree(8, cpu))
    weigher.reweigh(head, lottery, steps, 1)
    weigher.pick(head, lottery, x[:2].double())
    writer([x], 0, 1, None, 0)
    writer.keep(Copy(x, 6, 3), x, Pool(steps, x, 2), steps, 0, 1, True, 0)


def main():
    triton.runtime.driver.set_active(Driver())
    for name in ("ratio", "scan"):
        setattr(_scan_kernels, name, CompileOnly(getattr(_scan_kernels, name)))
    for steps in (128, 100, 1000):
        x, flag = torch.rand(4096, steps), torch.zeros(4096, steps, dtype=torch.bool)
        solve(GAE, [x, x, x, flag, flag, None, None, 0.9, 0.9], 1)
    _scan.ratio_solver(x, x.shape, x.dtype)(x, x, 80.0)
    for kind, shape, time_dim, dtype in [
        (RETURNS, (64, 8, 3), 1, torch.float64),
        (VTRACE, (64, 511), 1, torch.float32),
        (RETRACE, (9000, 4), 0, torch.bfloat16),
    ]:
        x, flag = torch.rand(shape).to(dtype), torch.zeros(shape[:2], dtype=torch.bool)
        lmbda = None if kind == RETURNS else x
        solve(kind, [x, x, x, flag.float(), flag.long(), x, flag, x, lmbda], time_dim)
    ring_kernels()


if __name__ == "__main__":
    main()

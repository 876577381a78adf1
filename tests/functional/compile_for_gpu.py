"""Compiles the kernels for one GPU architecture, without a GPU: ``python -m ... 80``.

It goes through the real launch code, so Triton specializes the arguments as it would on a card.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchrl_traj.functional._kernels import gpu, gpu_kernels
from torchrl_traj.functional._problem import GAE, RETRACE, RETURNS, VTRACE, pose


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
            assert self.kernel.warmup(*args, grid=grid, **kwargs).asm["cubin"]
            print(self.kernel.__name__)

        return compile_kernel


def main():
    triton.runtime.driver.set_active(Driver())
    for name in ("ratio", "lanes", "tiles"):
        setattr(gpu_kernels, name, CompileOnly(getattr(gpu_kernels, name)))
    regimes = [
        ((64, 8, 3), 1, torch.float64),
        ((64, 512), 1, torch.float32),
        ((9000, 1), 0, torch.bfloat16),
    ]
    for shape, time_dim, dtype in regimes:
        x, flag = torch.rand(shape).to(dtype), torch.zeros(shape[:2], dtype=torch.bool)
        gpu.ratio(x, x, 80.0, shape, torch.promote_types(dtype, torch.float32))
        for kind, operands in [
            (RETURNS, [x, x, None, flag, flag, x, flag, x, None]),
            (GAE, [x, x, x, flag, flag, None, None, 0.9, 0.9]),
            (VTRACE, [x, x, x, flag.float(), flag.long(), x, flag, 0.9, x]),
            (RETRACE, [x, x, x, flag, flag, x, None, 0.9, 1.0]),
        ]:
            gpu.solve(pose(kind, operands, time_dim))


if __name__ == "__main__":
    main()

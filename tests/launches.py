"""Counting what a call would ask of a GPU: its launches, and the times that the host waits."""

import contextlib
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

FREE = ("empty", "view", "promote_types", "scalar_tensor")
# Operations whose result, or whose result's shape, the host must have.
WAITING = ("_local_scalar_dense", "nonzero", "unique", "masked_select", "equal", "bincount")
# Methods that bring values to the host, of which CPU tensors tell the dispatcher nothing.
READING = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)


class Counted(TorchDispatchMode):
    """PyTorch's own operations, other than allocations and views."""

    def __init__(self):
        super().__init__()
        self.operations, self.waits = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__
        if not (operation.is_view or any(word in name for word in FREE)):
            self.operations.append(name)
        indices = args[1] if name.startswith(("index.", "index_put")) else ()
        by_mask = any(x is not None and x.dtype is torch.bool for x in indices)
        if by_mask or any(word in name for word in WAITING):
            self.waits.append(name)
        return operation(*args, **(kwargs or {}))


class _Reads(TorchFunctionMode):
    def __init__(self, counted, on_host):
        super().__init__()
        self.counted, self.on_host = counted, on_host

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in READING and not any(args[0] is x for x in self.on_host):
            self.counted.waits.append(function.__name__)
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def launches(on_host=()):
    """Counts our kernels too. Reading a tensor that lies ``on_host`` even with a GPU is no wait."""
    from torchrl_traj.kernels.backends import AsyncHostCopy
    from torchrl_traj.kernels.gpu.launch import Launch

    counted, on_host, launch, get = Counted(), list(on_host), Launch.__call__, AsyncHostCopy.get

    def counted_launch(self, *arguments):
        counted.operations.append(self._kernel.__name__)
        with _disable_current_modes(), torch._C.DisableTorchFunction():  # The interpreter copies.
            launch(self, *arguments)

    def arrived(self):
        on_host.append(numbers := get(self))
        return numbers

    with (
        patch.object(Launch, "__call__", counted_launch),
        patch.object(AsyncHostCopy, "get", arrived),
        _Reads(counted, on_host),
        counted,
    ):
        yield counted

"""A device called "other" for machines without a GPU.

Its tensors wrap CPU tensors, and refuse to meet plain ones, as CUDA's do. That finds mix-ups of
devices. It says nothing about streams, graphs or kernels.
"""

import functools
import runpy
import sys

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME, DEVICE = "other", "other:0"
aten = torch.ops.aten
# Like CUDA, it copies to and from the CPU, and takes CPU tensors as indices.
COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
FACTORIES = [
    *(aten.empty.memory_format, aten.empty_strided.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
    *(aten.randperm.default, aten.randperm.generator),
]


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        outer = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        outer.inner = inner
        return outer

    def __repr__(self):
        return f"Elsewhere({self.inner})"

    def __format__(self, spec):
        return format(self.inner, spec)

    def __reduce_ex__(self, protocol):
        return Elsewhere, (self.inner,)

    def __deepcopy__(self, memo):
        return self.clone()

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs, family = kwargs or {}, operation.overloadpacket
        if family not in COPIES:
            checked = [args[0], args[2:]] if family in INDEXING else [args, kwargs]
            if any(type(x) is torch.Tensor and x.ndim for x in pytree.tree_leaves(checked)):
                raise RuntimeError(f"{operation} found at least two devices, {DEVICE} and cpu")
        result = on_cpu(operation, args, kwargs)
        target = args[0].device if family is aten.copy_ else kwargs.get("device")
        if target is not None and target.type == "cpu":
            return result
        result = pytree.tree_map_only(torch.Tensor, cls, result)
        return return_and_correct_aliasing(operation, args, kwargs, result)


def on_cpu(operation, args, kwargs):
    args, kwargs = pytree.tree_map_only(Elsewhere, lambda x: x.inner, (args, kwargs))
    return operation(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))


def copy_from(source, target, non_blocking=False):
    on_cpu(aten.copy_.default, (target, source), {})
    return target


def ready(device):
    """``device``, set up if it is this one. Gradients work only if none were taken before."""
    if device == DEVICE:
        register()
    return device


@functools.cache  # The device lasts as long as the library that this returns.
def register():
    _setup_privateuseone_for_python_backend(NAME)
    torch.serialization.add_safe_globals([Elsewhere])
    module = getattr(torch, NAME)
    module.synchronize = lambda device=None: None  # TensorDict calls it.
    module.get_rng_state = lambda device=None: torch.get_rng_state()
    module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_copy_from", copy_from, "PrivateUse1")
    for factory in FACTORIES:
        library.impl(factory, lambda *a, f=factory, **k: Elsewhere(on_cpu(f, a, k)), "PrivateUse1")
    return library


if __name__ == "__main__":  # python -m tests.second_device script.py --device other
    register()
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")

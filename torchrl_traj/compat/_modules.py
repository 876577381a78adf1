"""What a collector must know of TensorDict's modules, and of TorchRL's specs.

The ``only_`` functions tell whether a module does no more than the plain thing, so that we may.
"""

from __future__ import annotations

from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Composite
from torchrl.envs.libs import gym


def _has_hooks(module: nn.Module) -> bool:
    """A ``safe=True`` projection is a hook, as is ``select_out_keys``."""
    compiled = module._compiled_call_impl is not None or "forward" in vars(module)
    return bool(module._forward_hooks or module._forward_pre_hooks or compiled)


def only_runs_its_parts(module: TensorDictSequential) -> bool:
    selects = module._select_before_return or module.partial_tolerant
    draws = getattr(module, "_requires_sample", True)
    return draws and not selects and module.inplace in (None, True) and not _has_hooks(module)


def only_calls_its_module(module: TensorDictModule) -> bool:
    positional = module._kwargs is None and module.method is None and not module.method_kwargs
    return positional and module.inplace is True and not _has_hooks(module)


def only_draws_once(module: ProbabilisticTensorDictModule) -> bool:
    seeded = module._generator is not None or module._generator_key is not None
    return module.num_samples is None and not seeded and not _has_hooks(module)


def action_spec_of(space: object) -> Composite:
    spec = gym._gym_to_torchrl_spec_transform(space, categorical_action_encoding=True)
    return spec if isinstance(spec, Composite) else Composite(action=spec)

"""Each private name of TorchRL, TensorDict and PyTorch that the package relies on."""

import ast
import inspect

import pytest
import torch
from tensordict import MemoryMappedTensor, NonTensorData, TensorDict
from torch.autograd import forward_ad
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    RayReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.envs import Compose, Transform
from torchrl.envs.libs import gym
from torchrl.objectives.value import advantages

from tests.world import discrete_actor
from torchrl_traj import compat

STATE = {
    "buffer": """_batch_size _collate_fn _futures_lock _notify_replay_state_change _pin_memory
        _iterator _prefetch _prefetch_queue _replay_lock _rng _sample_unit _sampler
        _storage _transform _write_lock _writer _service_shutdown _sample_dependency
        _pending_update_futures _sample_call_count_value _sampled_item_count_value _set_counter
        _requires_shared_state""",
    "storage": """_attached_entities _attached_entities_list
        _bump_mutation_revision _compilable _init _init_event
        _last_cursor_index _len _mutation_revision _set_last_cursor _share_memory_ _storage
        _storage_keys _wait_for_init _last_cursor _conditional_patch_leaf _apply_conditional_patch
        _validate_conditional_patch _len_value _last_cursor_index_value _mutation_revision_value""",
    "memmap": "_cleaned_up",
    "mapped": "_filename",
    "writer": "_compilable _cursor _cursor_value _generation _write_count _write_count_value",
    "sampler": "_empty _remaining_batches _rng _set_sample_names",
    "tensordict": "_batch_size _new_unsafe _td_dim_names _tensordict",
    "text": "_is_initialized _non_tensordict _tensordict",
    "compose": "_modules",
    "estimator": """_get_time_dim _group_ids _split_value_net_input
        _validate_recurrent_inputs""",
    "advantages": "_self_set_grad_enabled _self_set_skip_existing _standardize_by_group",
    "actor": """_compiled_call_impl _forward_hooks _forward_pre_hooks _requires_sample
        _select_before_return""",
    "network": "_kwargs",
    "draw": "_generator _generator_key",
    "gym": "_gym_to_torchrl_spec_transform",
    "tensor": "_is_zerotensor _version",
    "torch": "_foreach_copy_",
    "dropout": "_DropoutNd",
    "batchnorm": "_NormBase",
    "forward_ad": "_current_level",
    "torch_c": "_are_functorch_transforms_active",
}
# The methods that our subclasses override, and their parameters.
HOOKS = [
    (TensorDictReplayBuffer._sample, ["self"]),
    (TensorDictReplayBuffer._ServiceClass, ["service_backend", "args"]),
    (Transform._call, ["self", "next_tensordict"]),
    (Transform._step, ["self", "tensordict", "next_tensordict"]),
    (Transform._reset, ["self", "tensordict", "tensordict_reset"]),
    (Transform._reset_on_native_autoreset, ["self", "tensordict", "tensordict_reset"]),
]


@pytest.mark.parametrize("owner", STATE)
def test_private_state_exists(owner):
    storage = LazyTensorStorage(4, ndim=2, shared_init=True)
    buffer = TensorDictReplayBuffer(storage=storage, prefetch=1, batch_size=1)
    buffer.extend(TensorDict(x=torch.zeros(2, 2), batch_size=[2, 2]))
    subject = {
        "buffer": buffer,
        "storage": storage,
        "memmap": LazyMemmapStorage(4, auto_cleanup=False),
        "mapped": MemoryMappedTensor.zeros(1),
        "writer": buffer.writer,
        "sampler": buffer.sampler,
        "tensordict": TensorDict(),
        "text": NonTensorData(""),
        "compose": Compose(),
        "estimator": advantages.GAE(gamma=1.0, lmbda=1.0, value_network=None),
        "advantages": advantages,
        "actor": (actor := discrete_actor(torch.nn.Identity())),
        "network": actor[0],
        "draw": actor[1],
        "gym": gym,
        "tensor": torch.zeros(1),
        "torch": torch,
        "dropout": torch.nn.modules.dropout,
        "batchnorm": torch.nn.modules.batchnorm,
        "forward_ad": forward_ad,
        "torch_c": torch._C,
    }[owner]
    assert [name for name in STATE[owner].split() if not hasattr(subject, name)] == []


@pytest.mark.parametrize(("hook", "parameters"), HOOKS)
def test_hooks_keep_their_parameters(hook, parameters):
    assert list(inspect.signature(hook).parameters)[: len(parameters)] == parameters


def test_ray_handles_keep_their_names():
    source = inspect.getsource(inspect.getmodule(RayReplayBuffer))
    assert all(f"self.{name} = " in source for name in ("_rb", "_actor", "_client"))


def test_this_list_is_complete():
    source = inspect.getsource(compat)
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    used = {node.attr for node in nodes if getattr(node.value, "id", None) not in ("self", "sys")}
    private = {name for name in used if name[0] == "_" and name[1] != "_"}
    assert private <= set(" ".join(STATE.values()).split())

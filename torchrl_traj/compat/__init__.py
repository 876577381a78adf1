"""All use of TorchRL's and TensorDict's private state, and the names that old pickles use."""

from torchrl_traj.compat._buffer import (
    LATE_ATTRIBUTES,
    batch_being_prioritized,
    collated,
    count_sample,
    direct_batch_size,
    generator_of,
    has_transforms,
    lend_generator,
    name_sample,
    options,
    pins_memory,
    prefetch_in_order,
    prefetch_lock,
    ray_actor,
    reset_sampler,
    sampler_of,
    set_batch_size,
    set_sample_counts,
    share_buffer,
    stock_lock,
    transform_of,
    update_if_present,
    wake_waiters,
    without_prefetched,
)
from torchrl_traj.compat._estimators import (
    estimator_forward,
    standardized_by_group,
    steps_at_once,
    time_dim_for,
)
from torchrl_traj.compat._modules import (
    action_spec_of,
    only_calls_its_module,
    only_draws_once,
    only_runs_its_parts,
)
from torchrl_traj.compat._released import serve_released_names
from torchrl_traj.compat._storage import (
    Cursors,
    add_column,
    allocate,
    allocates_anywhere,
    attached,
    contents,
    is_compilable,
    revision,
    samplers,
    set_column,
    set_generations,
    share_contents,
    share_storage,
    touch,
    write_head,
)
from torchrl_traj.compat._tensordict import (
    children,
    dim_names,
    entry_at,
    is_zero_tensor,
    set_entries,
    tensor_version,
    tensor_versions,
    text_stack,
    unchecked_tensordict,
)

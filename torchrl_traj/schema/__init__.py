"""Entry names, a TensorDict as columns, and the checks on data. Only ``Keys`` is public."""

from torchrl_traj.schema._columns import (
    TEXT,
    Assembly,
    Groups,
    Leaves,
    assemble,
    differs,
    group_shape,
    take_apart,
    take_apart_with_text,
    texts_of,
    under,
)
from torchrl_traj.schema._devices import home_device, index_on, moved, own_copy
from torchrl_traj.schema._fits import check_dtype, check_fits, check_keys, tensors_of
from torchrl_traj.schema._flags import (
    CUT_KEY,
    END_FLAGS,
    FLAG_FIELDS,
    compared,
    flag_paths,
    is_named_observation,
    observations,
    renumbering,
    require_end_flags,
)
from torchrl_traj.schema._keys import (
    BURN_IN_MASK,
    DEFAULT_KEYS,
    ENDPOINT,
    INDEX,
    REWRITTEN,
    SCORE_FIELDS,
    STEPS_TO_NEXT,
    WEIGHT,
    Has,
    Key,
    Keys,
    Path,
    as_path,
    checked_keys,
    keys_attribute,
    locate,
    missing,
    named,
    overlaid,
    path_of,
    path_or_none,
    paths_of,
    require,
    show,
)
from torchrl_traj.schema._lent_keys import keys_in_force, lending_keys, time_dim_in_force
from torchrl_traj.schema._text import Lookup, Strings, as_bytes, collision, from_bytes, numbered
from torchrl_traj.schema._time import require_time_dim, time_dim_of, time_major

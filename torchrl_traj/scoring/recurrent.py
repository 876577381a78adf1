"""Finds the recurrent modules and states inside a module, and runs TorchRL's RNNs along time."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import GRUModule, LSTMModule, TransformerModule

from torchrl_traj.keys import Path, as_path
from torchrl_traj.observations import has_observation_name

# These layers may pass information between the steps of a batch.
_MIXES_TIME = (nn.RNNBase, nn.MultiheadAttention, nn.Conv1d, nn.GroupNorm, nn.Softmax)
_LIBRARIES = ("torch.nn.", "torchrl.", "tensordict.")


def within(module: object, kind: type | tuple[type, ...]) -> list[TensorDictModuleBase]:
    """Returns the submodules of type ``kind``, including ``module`` itself."""
    found = module.modules() if isinstance(module, nn.Module) else ()
    return [part for part in found if isinstance(part, kind)]


def rnns_in(module: object) -> list[TensorDictModuleBase]:
    return within(module, (LSTMModule, GRUModule))


def transformers_in(module: object) -> list[TensorDictModuleBase]:
    return within(module, TransformerModule)


def rnn_states(rnn: TensorDictModuleBase) -> dict[Path, Path]:
    """Maps each state key that an ``LSTMModule`` or ``GRUModule`` reads to its next state's key."""
    return dict(zip(map(as_path, rnn.in_keys[1:]), map(as_path, rnn.out_keys[1:])))


def states_of(module: TensorDictModuleBase) -> dict[Path, Path]:
    """Maps each recurrent state that any module reads to the key of its next state.

    Besides those of TorchRL's RNNs, a state is any input that the module also writes under "next",
    unless it is named like an observation.
    """
    reads = [as_path(key) for key in module.in_keys]
    writes = {as_path(key) for key in getattr(module, "out_keys", ())}
    states = {
        path: ("next", *path)
        for path in reads
        if ("next", *path) in writes and not has_observation_name(path[-1:])
    }
    for rnn in rnns_in(module):
        states |= {path: out for path, out in rnn_states(rnn).items() if path in reads}
    return states


def is_transparent(module: object) -> bool:
    """Returns whether all of a module's memory is known to be in TorchRL's RNNs or transformers.

    That is so if it consists of library layers that treat each step alone. Other modules have to be
    tested, which ``probe`` does.
    """
    known = {part for rnn in (*rnns_in(module), *transformers_in(module)) for part in rnn.modules()}
    return isinstance(module, nn.Module) and all(
        type(part).__module__.startswith(_LIBRARIES)
        and (part in known or not isinstance(part, _MIXES_TIME))
        # Without running statistics, a batch norm uses those of its batch even in eval mode.
        and getattr(part, "track_running_stats", True)
        and (not isinstance(part, TensorDictModule) or isinstance(part.module, nn.Module))
        for part in module.modules()
    )


def network_of(part: object) -> nn.RNNBase | None:
    """Returns the network inside a TorchRL RNN module if ``unroll`` can run it, or else None."""
    if type(part) not in (LSTMModule, GRUModule) or part.recurrent_backend != "pad":  # type: ignore[attr-defined]
        return None
    (network,) = part.children()  # type: ignore[attr-defined]
    return network if type(network) in (nn.LSTM, nn.GRU) and not network.proj_size else None


def unroll(rnn: TensorDictModuleBase, data: TensorDictBase, every_state: bool) -> TensorDictBase:
    """Does what ``rnn(data)`` does on ``[rows, time]`` data, but can return every step's state.

    TorchRL returns only the last state, with zeros before it. Without ``every_state``, this
    function repeats the last state at every time.
    """
    network, states = network_of(rnn), rnn_states(rnn)
    assert network is not None
    x = data.get(rnn.in_keys[0])
    if x.ndim != 3:
        raise ValueError(
            f"{type(rnn).__name__} takes one vector for each step, but got shape "
            f"{list(x.shape[2:])}. For several agents, wrap it in a module that folds them into "
            "the batch."
        )
    blank = x.new_zeros(len(x), 1, network.num_layers, network.hidden_size)
    first = [data.get(path, blank)[:, 0].transpose(0, 1).contiguous() for path in states]
    lstm = len(first) == 2
    if every_state and (lstm or network.num_layers > 1):
        y, after = _cell_by_cell(network, x.transpose(0, 1), first)
    else:
        y, last = network(x, tuple(first) if lstm else first[0])
        last = [state.transpose(0, 1).unsqueeze(1) for state in (last if lstm else [last])]
        after = [y.unsqueeze(2)] if every_state else [s.expand(*y.shape[:2], -1, -1) for s in last]
    for key, value in zip(rnn.out_keys, (y, *after)):
        data.set(key, value)
    return data


def _cell_by_cell(
    network: nn.RNNBase, x: Tensor, first: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Runs the network one step at a time, and returns its output and its states at every step.

    ``x`` is ``[time, rows, features]``, and the results are ``[rows, time, ...]``. ``first`` holds
    the initial states.
    """
    after = [x.new_empty(*x.shape[:2], len(s), s.shape[2], dtype=s.dtype) for s in first]
    for layer, weights in enumerate(network.all_weights):
        state = [s[layer] for s in first]
        for step, *targets in zip(x, *[states[:, :, layer] for states in after]):
            if len(state) == 2:
                state = list(torch.lstm_cell(step, state, *weights))
            else:
                state = [torch.gru_cell(step, state[0], *weights)]
            for target, value in zip(targets, state):
                target.copy_(value)
        x = after[0][:, :, layer]
    return x.transpose(0, 1), [states.transpose(0, 1) for states in after]

"""The public estimators: each names its operands and hands them to the one scan."""

from __future__ import annotations

from torch import Tensor

from torchrl_traj._checks import nonnegative
from torchrl_traj.functional._dispatch import ratio, solve
from torchrl_traj.functional._skip import gae_with_gaps
from torchrl_traj.kernels import GAE, RETRACE, RETURNS, UNWEIGHTED, VTRACE, Operand


def rho(log_prob: Tensor, behavior_log_prob: Tensor, *, max_log_ratio: float = 80.0) -> Tensor:
    """Importance ratio ``exp(clamp(log_prob - behavior_log_prob, ±max_log_ratio))``.

    Args:
        log_prob: log π of the stored actions, any shape.
        behavior_log_prob: log μ, of the policy that acted.
        max_log_ratio: the default keeps the ratio finite in float32.

    Example:
        >>> rho(torch.tensor([0.5]).log(), torch.tensor([0.25]).log())
        tensor([2.])
    """
    return ratio(log_prob, behavior_log_prob, nonnegative("max_log_ratio", max_log_ratio))


def returns(
    reward: Tensor,
    value: Tensor | None,
    next_value: Tensor | None,
    done: Tensor,
    terminated: Tensor,
    *,
    gamma: float | Tensor,
    time_dim: int,
    rho: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Discounted returns, optionally weighted by the importance ratio.

    ``G = V + min(rho, 1) * (r + gamma * (G at t+1 if linked, else V') - V)``. Without ``rho``,
    V cancels and ``value`` may be None. ``next_value=None`` bootstraps from 0.

    Returns:
        G, in the broadcast shape of the inputs.

    Example:
        >>> reward, no = torch.ones(3), torch.zeros(3, dtype=torch.bool)
        >>> returns(reward, None, torch.full((3,), 8.0), no, no, gamma=0.5, time_dim=0)
        tensor([2.7500, 3.5000, 5.0000])
    """
    if rho is not None and value is None:
        raise ValueError("returns weighted by rho need value, got None. Pass V, or drop rho.")
    operands: list[Operand] = [reward, value, next_value, done, terminated, rho, mask, gamma, None]
    return solve(RETURNS, operands, time_dim)[0]


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    *,
    gamma: float | Tensor,
    lmbda: float | Tensor,
    time_dim: int,
    mask: Tensor | None = None,
    skip: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Generalized advantage estimation (Schulman et al., 2016).

    ``A = r + gamma * V' - V + gamma * lmbda * <A>``.

    Args:
        skip: True at steps that are not the policy's, such as a tool's tokens. The result is GAE
            over the other steps, closed up, and 0 at these. An end among them still ends the
            episode. Their rewards and values count for nothing.

    Returns:
        A and the TD(λ) return A + V, in the broadcast shape of the inputs.

    Example:
        >>> reward, value = torch.ones(2), torch.tensor([2.0, 4.0])
        >>> next_value, done = torch.tensor([4.0, 10.0]), torch.tensor([False, True])
        >>> terminated = torch.tensor([False, False])  # a time limit: the last step bootstraps
        >>> gae(reward, value, next_value, done, terminated, gamma=0.5, lmbda=1.0, time_dim=0)
        (tensor([2., 2.]), tensor([4., 6.]))
    """
    operands: list[Operand] = [
        reward,
        value,
        next_value,
        done,
        terminated,
        None,
        mask,
        gamma,
        lmbda,
    ]
    if skip is not None:
        return gae_with_gaps(operands, skip, time_dim)
    advantage, value_target = solve(GAE, operands, time_dim)
    return advantage, value_target


def vtrace(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    *,
    rho: Tensor,
    gamma: float | Tensor,
    time_dim: int,
    lmbda: float | Tensor = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    mask: Tensor | None = None,
    weighted: bool = True,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al., 2018).

    With ``delta = r + gamma * V' - V``,
    ``D = min(rho, rho_max) * delta + gamma * lmbda * min(rho, c_max) * <D>``.

    Args:
        weighted: False leaves the leading ``min(rho, rho_max)`` out of the advantage. That suits
            PPO, whose ratio carries the step's own rho already.

    Returns:
        The advantage ``min(rho, rho_max) * (delta + gamma * lmbda * <D>)`` and the value target
        V + D, in the broadcast shape of the inputs.

    Example:
        >>> one, zero, no = torch.ones(2), torch.zeros(2), torch.zeros(2, dtype=torch.bool)
        >>> vtrace(one, zero, one * 2, no, no, rho=one / 2, gamma=0.5, time_dim=0)
        (tensor([1.2500, 1.0000]), tensor([1.2500, 1.0000]))
    """
    operands: list[Operand] = [reward, value, next_value, done, terminated, rho, mask, gamma, lmbda]
    caps = nonnegative("rho_max", rho_max), nonnegative("c_max", c_max)
    advantage, value_target = solve(VTRACE if weighted else UNWEIGHTED, operands, time_dim, *caps)
    return advantage, value_target


def retrace(
    reward: Tensor,
    q: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    *,
    rho: Tensor,
    gamma: float | Tensor,
    time_dim: int,
    lmbda: float | Tensor = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    """Retrace (Munos et al., 2016).

    ``Q = r + gamma * V' + gamma * lmbda * <min(rho, 1) * (Q - q)>``, where ``q`` values the stored
    action and ``next_value`` is the target policy's expected q at the next state.

    Returns:
        Q, in the broadcast shape of the inputs.

    Example:
        >>> one, no = torch.ones(2), torch.zeros(2, dtype=torch.bool)
        >>> retrace(one, one, one * 2, no, no, rho=one / 2, gamma=0.5, time_dim=0)
        tensor([2.2500, 2.0000])
    """
    operands: list[Operand] = [reward, q, next_value, done, terminated, rho, mask, gamma, lmbda]
    return solve(RETRACE, operands, time_dim)[0]

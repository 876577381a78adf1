"""The contract as plain loops over Python lists. It imports nothing from the package."""

from dataclasses import dataclass


def estimate(
    kind, r, v, nv, done, terminated, rho, mask, gamma, lmbda, rho_max=1.0, c_max=1.0, least=min
):
    """The results of one estimator on one lane; every argument up to ``lmbda`` is a list."""
    count = len(r)
    first, second, carried = [0.0] * count, [0.0] * count, [0.0] * count
    for t in reversed(range(count)):
        if not mask[t]:
            continue
        linked = t + 1 < count and mask[t + 1] and not done[t] and not terminated[t]
        bootstrap = 0.0 if terminated[t] else nv[t]
        later = carried[t + 1] if linked else 0.0
        delta = r[t] + gamma[t] * bootstrap - v[t]
        if kind == "returns":
            first[t] = carried[t] = r[t] + gamma[t] * (later if linked else bootstrap)
        elif kind == "weighted_returns":
            target = r[t] + gamma[t] * (later if linked else bootstrap)
            first[t] = carried[t] = v[t] + least(rho[t], 1.0) * (target - v[t])
        elif kind == "gae":
            first[t] = carried[t] = delta + gamma[t] * lmbda[t] * later
            second[t] = first[t] + v[t]
        elif kind.endswith("vtrace"):
            weight, trace = least(rho[t], rho_max), least(rho[t], c_max)
            carried[t] = weight * delta + gamma[t] * lmbda[t] * trace * later
            weight = weight if kind == "vtrace" else 1.0
            first[t], second[t] = weight * (delta + gamma[t] * lmbda[t] * later), v[t] + carried[t]
        else:
            first[t] = r[t] + gamma[t] * bootstrap + gamma[t] * lmbda[t] * later
            carried[t] = least(rho[t], 1.0) * (first[t] - v[t])
    return (first, second) if kind.endswith(("gae", "vtrace")) else (first,)


@dataclass
class Step:
    """One step of one lane. ``uid`` is unique, and is also its observation."""

    uid: int
    next_uid: int
    reward: float
    done: bool
    terminated: bool
    mask: bool = True
    is_init: bool | None = None
    traj_id: int | None = None
    start: bool = False  # an episode's first step, as far as the stored data can tell
    cut: bool = False
    agent_done: bool = False


def linked(lane, t, over_done=False):
    if t < 0 or t + 1 >= len(lane):
        return False
    here, after = lane[t], lane[t + 1]
    ends = ((here.done or here.terminated) and not over_done) or here.cut or after.is_init
    renumbered = (here.done or here.agent_done) and here.next_uid == after.uid
    return here.mask and after.mask and not ends and (here.traj_id == after.traj_id or renumbered)


def first_of_segment(lane, t):
    while linked(lane, t - 1):
        t -= 1
    return t


def first_seen(lane, t):
    """How far back a window may look."""
    while linked(lane, t - 1, over_done=lane[t].is_init is not None):
        t -= 1
    return t


def begins_episode(lane, t, intact):
    if lane[t].is_init is not None:
        return lane[t].is_init
    before = [step for step in lane[:t] if step.mask]
    return before[-1].done or before[-1].terminated if before else intact


def endpoint(lane, t, n):
    end = t
    while end - t + 1 < n and linked(lane, end):
        end += 1
    return end


def usable(lane, t, reach=0, horizon=0):
    first, end = first_seen(lane, t), endpoint(lane, t, horizon)
    has_past = t - first >= reach or lane[first].start
    has_future = end - t + 1 >= horizon or lane[end].terminated
    return lane[t].mask and has_past and has_future


def n_step(lane, t, n, gamma):
    end = endpoint(lane, t, n)
    return sum(gamma**i * step.reward for i, step in enumerate(lane[t : end + 1])), end


def window(lane, t, length, offset, repeat, field="uid", following=False):
    first = first_seen(lane, t)
    entries = [getattr(step, field) for step in lane[first : t + 1]]
    if following:
        entries.append(lane[t].next_uid)
    padding = entries[0] if repeat and not offset else 0
    padded = [padding] * (length + offset) + entries
    return padded[len(padded) - offset - length : len(padded) - offset]


def chains(lane, cross_episodes=False, reach=0):
    """Maximal lists of times that a slice may pass along."""
    result, previous = [], None
    for t, step in enumerate(lane):
        if not step.mask:
            continue
        if usable(lane, t, reach):
            joined = bool(result) and result[-1][-1] == previous
            if joined and not (previous == t - 1 and linked(lane, previous)):
                before = lane[previous]
                joined = cross_episodes and (before.done or before.terminated)
                joined = joined and step.is_init is not False and (step.start or not reach)
                joined = joined and not any(s.cut for s in lane[previous:t])
            result[-1].append(t) if joined else result.append([t])
        previous = t
    return result


def slices(lane, length, burn_in=0, pad=False, cross_episodes=False, reach=0):
    """Each window as (burn-in uids, learning uids), listed as often as it should be drawn."""
    result = []
    for chain in chains(lane, cross_episodes, reach):
        for start in range(1 - length, len(chain)) if pad else range(len(chain) - length + 1):
            times = chain[max(start, 0) : start + length]
            lead = range(max(first_of_segment(lane, times[0]), times[0] - burn_in), times[0])
            warm = tuple(lane[t].uid for t in lead if usable(lane, t, reach))
            result.append((warm, tuple(lane[t].uid for t in times)))
    return result


def window_mass(priorities, alpha, eta):
    return (eta * max(priorities) + (1 - eta) * sum(priorities) / len(priorities)) ** alpha


def gae(lane, gamma, lmbda, reach=0):
    """With V = uid and V' = next uid."""
    count = len(lane)
    return estimate(
        "gae",
        [step.reward for step in lane],
        [step.uid for step in lane],
        [step.next_uid for step in lane],
        [not linked(lane, t) for t in range(count)],
        [step.terminated for step in lane],
        None,
        [usable(lane, t, reach) for t in range(count)],
        [gamma] * count,
        [lmbda] * count,
    )[0]

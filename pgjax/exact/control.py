"""The best policy of a finite MDP, by policy iteration or backward induction."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pgjax import checks
from pgjax.distributions import Categorical
from pgjax.envs.finite import FiniteMDP, require_single
from pgjax.exact import horizon, inputs, lqr
from pgjax.exact.bellman import Bellman
from pgjax.exact.evaluation import (
    evaluate_table,
    may_not_end,
    promoted,
    solve_policy,
)
from pgjax.linalg import graph, systems
from pgjax.linalg.chain import Chain
from pgjax.linalg.compensated import constant

# An improvement this large, relative to the steps between values, cannot be rounding.
SURELY_BETTER = 1e-3


class Optimum(NamedTuple):
    """The best policy. With a horizon H the tables have a first axis of steps.

    Attributes:
        objective: the largest J.
        values: V [S]; NaN at states that have none, if the start need not reach them.
        actions: a best action [S], or the likeliest one of a soft optimum.
        probs: the policy [S, A], which `pg.policies.direct` takes.
        solved: False, with NaN in the floats, if there is no best policy or none was found.
    """

    objective: jax.Array
    values: jax.Array
    actions: jax.Array
    probs: jax.Array
    solved: jax.Array


def optimal(mdp: Any, *, entropy_weight: Any = 0.0) -> Any:
    """The best policy that sees the state, whatever it observes: an `Optimum` or an `LQROptimum`.

    With an `entropy_weight` τ it is the soft optimum, π ∝ exp(Q/τ). For `Episodic()` it is the
    best of the policies whose episodes end. The result has first derivatives in the MDP's arrays.

    >>> best = pg.exact.optimal(pg.problems.forest())
    >>> print(f"{best.objective:.3f}", best.actions)
    26.244 [0 0 0]
    """
    if inputs.is_lqr(mdp, entropy_weight):
        return lqr.optimal(mdp)
    require_single(mdp)
    best = _optimal(mdp, inputs.as_weight(entropy_weight))
    if may_not_end(mdp.criterion) and not inputs.is_finite(best.objective):
        raise ValueError(
            f"mdp, under every policy or under the best, {inputs.NEVER_ENDS} If they do all end, "
            f"{inputs.OUT_OF_RANGE}"
        )
    inputs.require_solved(best.objective, mdp)
    return best


@jax.jit
def _optimal(mdp: FiniteMDP, weight: jax.Array | None) -> Optimum:
    mdp, weight = promoted((mdp, weight))
    if mdp.criterion.horizon:
        values, logits = _backward_induction(mdp, weight)
        objective, converged = (mdp.initial * values[0]).sum(), jnp.array(True)
    else:
        logits, unbounded, converged = _policy_iteration(*lax.stop_gradient((mdp, weight)))
        # At the optimum the policy's own change has no first-order effect on the values.
        policy = Categorical(logits)
        found = evaluate_table(policy, mdp, weight)
        objective, values = found.objective, jnp.where(unbounded, jnp.nan, found.values)
        converged &= ~(unbounded & (mdp.initial > 0)).any()
        if weight is not None:
            usable = (logits > -jnp.inf) & ~jnp.isnan(found.advantages)
            change = jnp.where(usable, found.advantages, 0) / jnp.where(weight > 0, weight, jnp.inf)
            logits += change - lax.stop_gradient(change)
    solved = converged & jnp.isfinite(objective)
    objective, values, probs = checks.nan_unless(
        solved, (objective, values, Categorical(logits).probs)
    )
    return Optimum(objective, values, jnp.argmax(logits, -1).astype(jnp.int32), probs, solved)


def _greedy(q: jax.Array, allowed: jax.Array, weight: Any) -> tuple[jax.Array, jax.Array]:
    """The largest of E[q] + τ·entropy [S], and the logits [S, A] that attain it."""
    q = jnp.where(allowed, q, -jnp.inf)
    is_best = jnp.argmax(q, 1, keepdims=True) == jnp.arange(q.shape[1])
    best, hard = jnp.where(is_best, q, 0).sum(1), jnp.where(is_best, 0, -jnp.inf).astype(q.dtype)
    if weight is None:
        return best, hard
    soft = jnp.where(allowed, q - best[:, None], 0) / jnp.where(weight > 0, weight, 1)
    logits = jnp.where(allowed & (weight > 0), soft, hard)
    return best + weight * jax.nn.logsumexp(logits, 1), logits


def _backward_induction(mdp: FiniteMDP, weight: Any) -> tuple[jax.Array, jax.Array]:
    bellman = Bellman.of(mdp)
    horizon.require_room(bellman, mdp.criterion.horizon or 1)

    def earlier(later: horizon.Values, _: None) -> tuple[horizon.Values, Any]:
        rough = constant(_greedy(bellman.q_values(jnp.add(*later)), mdp.action_mask, weight)[0])
        fine, logits = _greedy(horizon.backup(bellman, later, rough), mdp.action_mask, weight)
        return (rough, fine), (rough + fine, logits)

    zeros = jnp.zeros_like(mdp.initial)
    return lax.scan(earlier, (zeros, zeros), length=mdp.criterion.horizon, reverse=True)[1]


class _Iterate(NamedTuple):
    logits: jax.Array
    values: jax.Array
    tolerance: jax.Array
    loops: jax.Array
    improving: jax.Array
    steps: jax.Array


def _policy_iteration(mdp: FiniteMDP, weight: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The logits, the states whose value has no bound, and whether the iteration settled."""
    plain, allowed = Bellman.of(mdp), mdp.action_mask
    chain, eps = plain.chain, jnp.finfo(mdp.probs.dtype).eps
    start, lost = jnp.where(allowed, jnp.zeros_like(plain.rewards), -jnp.inf), None
    if may_not_end(mdp.criterion):
        allowed, lost, progress = _ways_out(chain, allowed)
        start = _greedy(progress, allowed, None)[1]

    def improve(state: _Iterate) -> _Iterate:
        policy = Categorical(state.logits)
        bellman = plain.with_entropy(policy, weight)
        found, gains = solve_policy(bellman, policy.probs, mdp, lost)
        usable: Any = allowed
        if gains is not None:
            # Reaching a class with a higher gain comes before any difference in value.
            top = _greedy(gains, allowed, None)[0][:, None]
            noise = state.tolerance[:, None] * abs(jnp.where(allowed, plain.rewards, 0)).max()
            usable = allowed & (gains >= top - noise)
        surplus, logits = _greedy(found.advantages + (plain.extra - bellman.extra), usable, weight)

        scale = _error_scale(chain, found.values, logits) + (0 if weight is None else weight)
        # Where no value moved, the last changes were among ties, so ask for more of the next.
        stalled = (abs(found.values - state.values) <= 16 * eps * (abs(found.values) + scale)).all()
        tolerance = jnp.minimum(state.tolerance * jnp.where(stalled, 4, 1), SURELY_BETTER)
        better = (surplus > tolerance * scale) | (~usable & (state.logits > -jnp.inf)).any(1)
        # The first step leaves the uniform policy, and a soft step is never among ties.
        changes = better | (state.steps == 0) & (lost is None) | (weight is not None and weight > 0)
        logits, loops = jnp.where(changes[:, None], logits, state.logits), state.loops
        if lost is not None:
            # A loop that seems better than ending is a tie, or pays without bound.
            looping = graph.endless_states(chain.mix(Categorical(logits).probs)) & ~lost
            logits = jnp.where(looping[:, None], state.logits, logits)
            loops |= looping & better & (surplus > SURELY_BETTER * scale)
            better &= ~(loops | lost)
            tolerance *= jnp.where(looping, 4, 1)
        improving = better.any() | (state.steps == 0)
        return _Iterate(logits, found.values, tolerance, loops, improving, state.steps + 1)

    zeros, limit = jnp.zeros_like(mdp.initial), 100 + 2 * mdp.num_states
    first = _Iterate(
        start, zeros + jnp.inf, zeros + 4 * eps, zeros > 0, jnp.array(True), jnp.int32(0)
    )
    last = lax.while_loop(lambda state: state.improving & (state.steps < limit), improve, first)
    unbounded = last.loops
    if lost is not None:
        unbounded = graph.largest_reachable(chain.mix(allowed), last.loops)
    return last.logits, unbounded, ~last.improving & ~jnp.isnan(last.values).any()


def _error_scale(chain: Chain, values: jax.Array, logits: jax.Array) -> jax.Array:
    """What the rounding in the advantage of `logits` is proportional to, in each state [S]."""
    gaps = abs(chain.at_successors(values) - values[:, None, None])
    scale = (Categorical(logits).probs * (chain.weights * gaps).sum(-1)).sum(1)
    scale += jnp.finfo(values.dtype).eps * abs(values)
    return scale + jnp.ptp(values) if systems.is_iterative(chain) else scale


def _ways_out(chain: Chain, mask: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Actions that keep ending certain, states that have none, and each action's progress.

    Progress [S, A] is the probability of coming nearer to the end. A policy that always makes some
    is sure to end, which policy iteration needs of its start.
    """

    def safe(lost: jax.Array) -> jax.Array:
        return mask & (lost[:, None] | ~graph.can_enter(chain, lost))

    def shrink(state: Any) -> Any:
        lost = state[0]
        allowed = safe(lost) & ~lost[:, None]

        def widen(state: Any) -> Any:
            near, progress, _ = state
            onward = jnp.where(allowed, chain.leak + chain.step(near.astype(progress.dtype)), 0)
            new = ~near & (onward > 0).any(1)
            return near | new, jnp.where(new[:, None], onward, progress), new.any()

        start = jnp.zeros_like(lost), jnp.zeros_like(chain.leak), jnp.array(True)
        near, progress, _ = lax.while_loop(lambda state: state[2], widen, start)
        return ~near, progress, (~near != lost).any()

    start = jnp.zeros(chain.size, bool), jnp.zeros_like(chain.leak), jnp.array(True)
    lost, progress, _ = lax.while_loop(lambda state: state[2], shrink, start)
    return safe(lost), lost, progress

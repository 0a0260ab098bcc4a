"""Running a job: one problem with its seeds divided among workers, or a stack with its problems."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pgjax import checks, devices
from pgjax.exact import values
from pgjax.exact.variance import stationary_start
from pgjax.sampling import chunks, inputs
from pgjax.sampling.blocks import Sampler
from pgjax.sampling.samplers import make_sampler
from pgjax.struct import PyTree
from pgjax.study.plan import Job, Problem
from pgjax.study.reference import Depth, Reference, exact_figures, reference
from pgjax.study.results import ExactFigures
from pgjax.study.summary import summarise

Advance = Callable[[float], None]
Axes = tuple[int | None, ...]


class Findings(NamedTuple):
    """A job's figures, with the lanes last and, for a stack, the problems first.

    `sampled` is a `Summary`, or until they are joined one for each part of the job.
    """

    objective: Any
    gradient: Any
    sampled: Any
    exact: ExactFigures | None


def run_one(
    key: jax.Array,
    problem: Problem,
    job: Job,
    num_seeds: int,
    depth: Depth | None,
    advance: Advance,
) -> Findings:
    """The findings on one problem. `advance` is told of each fraction of it that gets done."""
    known, samplers = _prepare(problem, job)
    if not _exists(known, problem):
        _explain(problem, job)
    share = 1 / (num_seeds * len(samplers))
    groups = [
        chunks.run_seeds(sampler, key, num_seeds, lambda seeds: advance(seeds * share))
        for sampler in samplers
    ]
    summaries = [summarise(each, known.gradient) for each in groups]
    found = Findings(known.objective, known.gradient, summaries, _exact(problem, known, job, depth))
    return _joined(found, job.parts(problem.env))


def run_stack(
    key: jax.Array,
    problem: Problem,
    axes: Axes,
    job: Job,
    num_seeds: int,
    depth: Depth | None,
    advance: Advance,
) -> Findings:
    """The findings on each problem of a stack; `axes` says which parts of `problem` are stacked."""
    nothing = Problem(None, None, None)
    stacked = jax.tree.map(np.asarray, _mixed(axes, problem, nothing))
    shared = _mixed(axes, nothing, problem)
    size, num_workers = len(problem.env.initial), devices.num_workers()

    def taken(index: Any) -> Problem:
        return jax.tree.map(lambda leaf: leaf[index], stacked)

    def single(index: int) -> Problem:
        return _mixed(axes, taken(index), shared)

    per_slab = num_workers * _problems_per_round(single(0), job, num_seeds)
    slabs = []
    if size < num_workers or per_slab == 0:
        for index in range(size):
            found = run_one(key, single(index), job, num_seeds, depth, lambda x: advance(x / size))
            slabs.append(jax.tree.map(lambda leaf: leaf[None], found))
    else:
        # Slabs of one size compile once; the last repeats a problem to fill up.
        per_slab = -(-size // -(-size // per_slab))
        for begin in range(0, size, per_slab):
            slab = taken(np.minimum(np.arange(begin, begin + per_slab), size - 1))
            found, exists = devices.map_parts(
                _Slab(axes, num_seeds, depth), slab, (shared, job, key)
            )
            if not (exists := np.asarray(exists)).all():
                index = begin + int(np.argmin(exists))
                _explain(single(index), job, f"In MDP {index} of the stack: ")
            slabs.append(_joined(found, job.parts(problem.env)))
            advance(min(per_slab, size - begin) / size)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:size], *slabs)


@dataclasses.dataclass(frozen=True)
class _Slab:
    """One worker's whole study of several problems, and whether each has a reference."""

    axes: Axes
    num_seeds: int
    depth: Depth | None

    def __call__(self, stacked: Problem, others: PyTree) -> tuple[Findings, jax.Array]:
        shared, job, key = others

        def prepare(own: Problem) -> Any:
            problem = _mixed(self.axes, own, shared)
            known, samplers = _prepare(problem, job)
            return known, samplers, _exact(problem, known, job, self.depth), _exists(known, problem)

        def sample(one: tuple[list[Sampler], jax.Array]) -> Any:
            groups = [chunks.run_seeds_at_once(each, key, self.num_seeds) for each in one[0]]
            return [summarise(each, one[1]) for each in groups]

        known, samplers, exact, exists = jax.vmap(prepare)(stacked)
        todo = (samplers, known.gradient)
        summaries = jax.lax.map(sample, todo) if devices.on_cpu() else jax.vmap(sample)(todo)
        return Findings(known.objective, known.gradient, summaries, exact), exists


@jax.jit
def _prepare(problem: Problem, job: Job) -> tuple[Reference, list[Sampler]]:
    known, (params, env, _) = reference(problem, job.policy), problem
    return known, [
        make_sampler(
            part.lanes(known.critics),
            params,
            job.policy,
            env,
            known.start,
            job.num_steps,
            job.length,
        )
        for part in job.parts(env)
    ]


def _exact(problem: Problem, known: Reference, job: Job, depth: Depth | None) -> Any:
    return depth and exact_figures(problem, known, job.only(job.local_lanes), depth)


def _mixed(axes: Axes, if_stacked: Problem, if_shared: Problem) -> Problem:
    parts = zip(axes, if_stacked, if_shared, strict=True)
    return Problem._make(shared if axis is None else stacked for axis, stacked, shared in parts)


def _problems_per_round(problem: Problem, job: Job, num_seeds: int) -> int:
    """How many such problems one worker can finish in a round, and hold in memory together."""
    samplers = _prepare.eval_shape(problem, job)[1]
    work = num_seeds * sum(sampler.numbers_per_seed for sampler in samplers)
    held = sum(leaf.size for leaf in jax.tree.leaves(samplers)) + problem.env.num_states**2
    if not devices.on_cpu():
        # There all the seeds of a round run at once, so their work is held in memory too.
        held += 4 * work
    return chunks.numbers_per_round() // max(work, 8 * held)


def _exists(known: Reference, problem: Problem) -> Any:
    if not inputs.has_model(problem.env):
        return True
    parts = (known.objective, known.gradient, known.start)
    xp = checks.namespace(parts)
    return xp.stack([xp.isfinite(part).all() for part in jax.tree.leaves(parts)]).all()


def _explain(problem: Problem, job: Job, prefix: str = "") -> None:
    """Raise with the reason that a problem has no reference. Outside `jit` each call knows why."""
    arguments = (problem.params, job.policy, jax.tree.map(jnp.asarray, problem.env))
    try:
        values.gradient(*arguments)
        stationary_start(*arguments)
    except ValueError as error:
        raise ValueError(f"{prefix}{error}") from None
    raise ValueError(f"{prefix}The policy has no finite objective to compare with: is it stable?")


def _joined(found: Findings, parts: list[Job]) -> Findings:
    """The findings in NumPy, with the parts' summaries side by side and their padding removed."""
    found = jax.tree.map(np.asarray, found)
    counts = [len(part.estimators) for part in parts]

    def join(*leaves: np.ndarray) -> np.ndarray:
        return np.concatenate([x[..., :n] for x, n in zip(leaves, counts, strict=True)], axis=-1)

    return found._replace(sampled=jax.tree.map(join, *found.sampled))

"""Running a job: one problem with its seeds divided among workers, or a stack with its problems."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pgjax import checks, devices
from pgjax.envs.finite import FiniteMDP
from pgjax.exact import values
from pgjax.exact.variance import stationary_start
from pgjax.sampling import chunks, inputs
from pgjax.sampling.blocks import Sampler
from pgjax.sampling.samplers import make_sampler
from pgjax.struct import PyTree
from pgjax.study.plan import Job, Problem
from pgjax.study.reference import Depth, Reference, exact_figures, reference
from pgjax.study.results import ExactFigures
from pgjax.study.summary import Summary, summarise

Advance = Callable[[float], None]
Axes = tuple[int | None, ...]


class Findings(NamedTuple):
    """A job's figures in NumPy, with the lanes last and, for a stack, the problems first."""

    objective: Any
    gradient: Any
    sampled: Summary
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
    known = reference(problem, job.policy)
    parts = _parts(job, problem)
    samplers = [_sampler(problem, known, part) for part in parts]
    if not _exists(known, problem):
        _explain(problem, job)
    share = 1 / (num_seeds * len(parts))
    summaries = [
        summarise(
            chunks.run_seeds(sampler, key, num_seeds, lambda seeds: advance(seeds * share)),
            known.gradient,
        )
        for sampler in samplers
    ]
    exact = depth and exact_figures(problem, known, job.only(job.local_lanes), depth)
    return _joined(Findings(known.objective, known.gradient, summaries, exact), parts)  # type: ignore[arg-type]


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
    size, num_workers = len(problem.env.initial), devices.num_workers()  # type: ignore[attr-defined]
    on_host = Problem(
        *(x if a is None else jax.device_get(x) for x, a in zip(problem, axes, strict=True))
    )

    def taken(index: Any) -> Problem:
        return Problem(
            *(
                part if axis is None else jax.tree.map(lambda leaf: leaf[index], part)
                for part, axis in zip(on_host, axes, strict=True)
            )
        )

    first = taken(0)
    per_slab = num_workers * _problems_per_round(first, job, num_seeds)
    slabs = []
    if size < num_workers or per_slab == 0:
        for index in range(size):
            found = run_one(
                key, taken(index), job, num_seeds, depth, lambda done: advance(done / size)
            )
            slabs.append(jax.tree.map(lambda leaf: leaf[None], found))
    else:
        # Slabs of one size compile once; the last repeats a problem to fill up.
        per_slab = -(-size // -(-size // per_slab))
        for begin in range(0, size, per_slab):
            slab = taken(np.minimum(np.arange(begin, begin + per_slab), size - 1))
            stacked = [None if axis is None else x for x, axis in zip(slab, axes, strict=True)]
            shared = [x if axis is None else None for x, axis in zip(slab, axes, strict=True)]
            found, exists = devices.map_parts(
                _Slab(axes, num_seeds, depth), stacked, (shared, job, key)
            )
            if not (exists := np.asarray(exists)).all():
                index = begin + int(np.argmin(exists))
                _explain(taken(index), job, f"In MDP {index} of the stack: ")
            slabs.append(_joined(found, _parts(job, first)))
            advance(min(per_slab, size - begin) / size)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:size], *slabs)


@dataclasses.dataclass(frozen=True)
class _Slab:
    """One worker's whole study of several problems."""

    axes: Axes
    num_seeds: int
    depth: Depth | None

    def __call__(self, stacked: list[PyTree], others: PyTree) -> tuple[Findings, jax.Array]:
        shared, job, key = others

        def prepare(own: list[PyTree]) -> Any:
            problem = Problem(
                *(s if a is None else o for o, s, a in zip(own, shared, self.axes, strict=True))
            )
            known = reference(problem, job.policy)
            exact = self.depth and exact_figures(
                problem, known, job.only(job.local_lanes), self.depth
            )
            samplers = [_sampler(problem, known, part) for part in _parts(job, problem)]
            return Findings(known.objective, known.gradient, samplers, exact), _exists(
                known, problem
            )  # type: ignore[arg-type]

        def sample(one: tuple[list[Sampler], jax.Array]) -> list[Summary]:
            return [
                summarise(chunks.run_seeds_at_once(each, key, self.num_seeds), one[1])
                for each in one[0]
            ]

        found, exists = jax.vmap(prepare)(stacked)
        todo = (found.sampled, found.gradient)
        summaries = jax.lax.map(sample, todo) if devices.on_cpu() else jax.vmap(sample)(todo)
        return found._replace(sampled=summaries), exists


def _parts(job: Job, problem: Problem) -> list[Job]:
    """The job, split so that other estimators do not keep local ones from the fast sampler."""
    local, count = job.local_lanes, len(job.estimators)
    if not isinstance(problem.env, FiniteMDP) or len(local) in (0, count):
        return [job]
    return [job.only(local), job.only(tuple(range(len(local), count)))]


def _sampler(problem: Problem, known: Reference, job: Job) -> Sampler:
    lanes = job.lanes(known.critics)
    return make_sampler(lanes, problem.params, job.policy, problem.env, known.start, job.num_steps)


@jax.jit
def _samplers(problem: Problem, job: Job) -> list[Sampler]:
    known = reference(problem, job.policy)
    return [_sampler(problem, known, part) for part in _parts(job, problem)]


def _problems_per_round(problem: Problem, job: Job, num_seeds: int) -> int:
    """How many such problems one worker can finish in a round, and hold in memory together."""
    samplers = _samplers.eval_shape(problem, job)
    work = num_seeds * sum(sampler.numbers_per_seed for sampler in samplers)
    held = sum(leaf.size for leaf in jax.tree.leaves(samplers)) + problem.env.num_states**2  # type: ignore[attr-defined]
    if not devices.on_cpu():
        work *= 32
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

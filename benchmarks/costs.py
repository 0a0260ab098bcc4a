"""What has no baseline: `python -m benchmarks.costs` times start-up and growth with size."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import pgjax as pg
from benchmarks.harness import time_call, with_peak_memory

COMMAND = ("-m", "pgjax", "compare", "FrozenLake-v1")
IMPORTS = (
    "import time; t = time.perf_counter; a = t(); import jax, optax; b = t(); import pgjax; "
    "print((t() - b) / (b - a))"
)


def python(*arguments: str, **environment: str) -> tuple[float, subprocess.CompletedProcess[str]]:
    plain = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments],
        env=plain | environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return time.perf_counter() - start, done


def start_up() -> Iterator[tuple[str, str]]:
    share = statistics.median(float(python("-c", IMPORTS)[1].stdout) for _ in range(5))
    yield "`import pgjax`, on top of `import jax, optax`", f"{share:.0%}"
    with tempfile.TemporaryDirectory() as cache:
        seconds, done = python(*COMMAND, XDG_CACHE_HOME=cache, JAX_LOG_COMPILES="1")
        count = done.stderr.count("Finished XLA compilation")
        yield "`pgjax compare FrozenLake-v1`, first run", f"{seconds:.1f} s, {count} compilations"
        yield "The same, from its cache", f"{python(*COMMAND, XDG_CACHE_HOME=cache)[0]:.1f} s"


def growth() -> Iterator[tuple[str, str]]:
    key, logits = jax.random.key(0), jnp.zeros((32, 4))
    mdp = pg.problems.garnet(key, 32, 4, 4)
    for seeds, steps in [(10**5, 128), (10**6, 128), (10**7, 128), (10**5, 1280)]:

        def run(seeds: int = seeds, steps: int = steps) -> pg.Study:
            sizes = {"num_seeds": seeds, "num_steps": steps}
            return pg.compare(key, logits, pg.policies.softmax, mdp, **sizes, exact=False)

        run(min(seeds, 10**6))
        (seconds, _), added = with_peak_memory(lambda: time_call(run))
        yield (
            f"S1 with {seeds:,} seeds × {steps:,} steps",
            f"{seconds:.3g} s, {added / 1e6:.0f} MB added",
        )


if __name__ == "__main__":
    print("| What | Measured |\n|---|--:|")
    for rows in (start_up, growth):
        for row in rows():
            print(f"| {' | '.join(row)} |", flush=True)

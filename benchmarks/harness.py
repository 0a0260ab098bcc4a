"""Timing a workload beside its baseline.

Each workload module has `WORKLOADS`, a dict from an id such as "S1" to a function
`(quick: bool) -> Iterator[Case]`. It imports its peers inside that function, so that a missing
one skips only the workloads that need it.
"""

import statistics
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import psutil


class Case(NamedTuple):
    """One piece of work, done by pgjax and by a baseline."""

    description: str
    ours: Callable[[], Any]
    baseline: Callable[[], Any]
    check: Callable[[Any, Any], None]  # raises unless the two results agree
    work: float  # units done by one call of `ours`
    unit: str
    baseline_scale: float = 1.0  # the baseline does 1/scale of the work, where all would not fit


class Timing(NamedTuple):
    """Median seconds per call, and what the first call cost on top."""

    description: str
    seconds: float
    baseline_seconds: float
    compile_seconds: float
    peak_bytes: int
    throughput: float
    unit: str

    @property
    def ratio(self) -> float:
        return self.baseline_seconds / self.seconds

    def __str__(self) -> str:
        return (
            f"{self.description}: {self.ratio:.2f}× ({self.seconds * 1e3:.4g} ms against "
            f"{self.baseline_seconds * 1e3:.4g} ms), compile {self.compile_seconds:.1f} s, "
            f"peak {self.peak_bytes / 1e6:.0f} MB"
        )


def measure(case: Case, repeats: int = 5) -> Timing:
    """Check the two results against each other, then time the two sides in turn."""
    (first, result), peak = with_peak_memory(lambda: time_call(case.ours))
    case.check(result, time_call(case.baseline)[1])
    pairs = [(time_call(case.ours)[0], time_call(case.baseline)[0]) for _ in range(repeats)]
    ours, baseline = (statistics.median(side) for side in zip(*pairs, strict=True))
    return Timing(
        case.description,
        ours,
        baseline * case.baseline_scale,
        max(first - ours, 0),
        peak,
        case.work / ours,
        case.unit,
    )


def time_call(call: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds until the result is ready, and the result."""
    # Without a pause, the previous call's clean-up is charged to this one.
    time.sleep(0.1)
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def with_peak_memory(call: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and the most memory that the call added, compilation included."""
    device, process, done = jax.local_devices()[0], psutil.Process(), threading.Event()

    def in_use() -> int:
        return (device.memory_stats() or {}).get("bytes_in_use") or process.memory_info().rss

    readings = [in_use()]

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(in_use())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = call()
    finally:
        done.set()
        watcher.join()
    return result, max(*readings, in_use()) - readings[0]

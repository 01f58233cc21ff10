"""Timing jobs against each other."""

import time
from collections.abc import Callable, Mapping

from polu_export.util.progress import progress

_ROUNDS = 5


def interleave(
    jobs: Mapping[str, Callable[[], object]],
    seconds: float,
    rounds: int = _ROUNDS,
    pause: float = 0,
) -> dict[str, list[float]]:
    """Seconds per call. The jobs take turns, so that a busy moment falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for job in jobs.values():
        job()
    with progress("Timing", rounds * len(jobs)) as advance:
        for _ in range(rounds):
            for name, job in jobs.items():
                time.sleep(pause)
                start = now = time.perf_counter()
                while now == start or now - start < seconds / rounds:
                    job()
                    before, now = now, time.perf_counter()
                    times[name].append(now - before)
                advance(1)
    return times

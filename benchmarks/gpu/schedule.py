"""Runs a check's jobs side by side, as far as the processors and the GPU's memory allow."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple


class Job(NamedTuple):
    """Tasks that one process does in turn."""

    section: str
    module: str
    names: Sequence[str]
    gib: float  # of the GPU's memory


def run_jobs(jobs: Sequence[Job], run: Callable[[Job], object], workers: int, gib: float) -> None:
    """Starts the earliest job that fits beside those under way. One that fits nowhere runs alone."""
    waiting = list(jobs)
    running: dict[Future[object], Job] = {}
    with ThreadPoolExecutor(workers) as pool:
        while waiting or running:
            free = gib - sum(job.gib for job in running.values())
            fitting = [job for job in waiting if job.gib <= free or not running]
            if fitting and len(running) < workers:
                waiting.remove(fitting[0])
                running[pool.submit(run, fitting[0])] = fitting[0]
                continue
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                future.result()
                del running[future]

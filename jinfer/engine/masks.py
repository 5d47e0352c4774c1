"""Computes grammar masks on worker threads, beside the forward pass, so that a slow mask delays only its own request.

llguidance releases the GIL while it computes a mask. A mask is late if it is not ready soon after the forward pass.
The step then goes on without it, and its sequence is left out of the following steps until the mask is ready.
"""

import concurrent.futures
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from jinfer.engine.sequence import Sequence
from jinfer.executor.inputs import Mask
from jinfer.text.grammar.state import GrammarState

# How long a step waits for a mask: with others in it, with no other request running, and for a grammar known as slow.
_WAIT_SECONDS = 0.005
_LONE_WAIT_SECONDS = 0.05
_SLOW_WAIT_SECONDS = 0.001
_FAST_SECONDS = 0.0005  # a grammar that has been late counts as slow until a mask takes less CPU time than this


class MaskThread(threading.Thread):
    """The thread of one sequence. A pool could fill up with slow masks, and refuses work once `main` has returned."""

    def __init__(self) -> None:
        super().__init__(name="jinfer-grammar", daemon=True)
        self.future: Future[list[Mask]] = Future()  # of the last job
        self.cpu_seconds = 0.0  # likewise
        self.is_slow = False
        self._jobs: queue.SimpleQueue[tuple[GrammarState, list[int]] | None] = queue.SimpleQueue()
        self.start()

    def submit(self, grammar: GrammarState, drafts: list[int]) -> None:
        """Starts a job. The last one must have finished."""
        self.future = Future()
        self._jobs.put((grammar, drafts))

    def close(self) -> None:
        self._jobs.put(None)

    def run(self) -> None:
        while job := self._jobs.get():
            grammar, drafts = job
            began = time.thread_time()
            try:
                masks = grammar.allowed(drafts)
            except BaseException as error:  # which includes Rust's panics; otherwise the job would never end
                self.future.set_exception(error)
            else:
                self.cpu_seconds = time.thread_time() - began
                self.future.set_result(masks)


class MaskWorkers:
    """Runs `GrammarState.allowed` for the engine's thread, which alone may call these methods."""

    def __init__(self) -> None:
        self.late: dict[Sequence, Future[list[Mask]]] = {}  # until `take_late` returns them
        self._workers: dict[Sequence, MaskThread] = {}
        self._closing: list[MaskThread] = []  # their sequences have left, but they may still be computing

    def submit(self, sequence: Sequence, drafts: list[int]) -> None:
        """Starts on the masks for a sequence's next token and for the token after each draft token."""
        assert sequence.request.grammar
        if sequence not in self._workers:
            self._workers[sequence] = MaskThread()
        self._workers[sequence].submit(sequence.request.grammar, drafts)

    def collect(
        self, sequences: list[Sequence], is_computing: Callable[[], bool], is_alone: bool
    ) -> dict[Sequence, Future[list[Mask]]]:
        """Waits while the device `is_computing` and a little longer. It returns the finished jobs; others are late."""
        workers = [self._workers[sequence] for sequence in sequences]
        while pending := [worker for worker in workers if not worker.future.done()]:
            timeout = _LONE_WAIT_SECONDS if is_alone else _WAIT_SECONDS
            if all(worker.is_slow for worker in pending):
                timeout = _SLOW_WAIT_SECONDS
            concurrent.futures.wait([worker.future for worker in pending], timeout)
            if not is_computing():
                break
        finished = {}
        for sequence, worker in zip(sequences, workers, strict=True):
            if worker.future.done():
                finished[sequence] = worker.future
                worker.is_slow = worker.is_slow and worker.cpu_seconds > _FAST_SECONDS
            else:
                self.late[sequence] = worker.future
                worker.is_slow = True
        return finished

    def take_late(self) -> dict[Sequence, Future[list[Mask]]]:
        """Returns the late jobs that have finished since the last call."""
        finished = [sequence for sequence, future in self.late.items() if future.done()]
        return {sequence: self.late.pop(sequence) for sequence in finished}

    def wait_for_late(self) -> None:
        """Waits for any late job, but so briefly that new requests hardly notice."""
        if self.late:
            concurrent.futures.wait(self.late.values(), _WAIT_SECONDS, concurrent.futures.FIRST_COMPLETED)

    def is_slow(self, sequence: Sequence) -> bool:
        """Whether the sequence must do without drafts, each token of which needs another mask."""
        return sequence in self._workers and self._workers[sequence].is_slow

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._workers:
            worker = self._workers.pop(sequence)
            worker.close()
            self._closing = [each for each in [*self._closing, worker] if each.is_alive()]
        self.late.pop(sequence, None)

    def close(self) -> None:
        """Waits for every thread to end, since one that is in llguidance would crash an interpreter that exits."""
        for sequence in list(self._workers):
            self.remove(sequence)
        for worker in self._closing:
            worker.join()

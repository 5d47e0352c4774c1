"""Keeps the prefix cache on disk over a sleep or a restart, and carries out llama-server's slot actions."""

import contextlib
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax

from jinfer.engine.core import EngineCore
from jinfer.engine.sequence import Sequence
from jinfer.errors import JinferError, RequestError, UnavailableError
from jinfer.executor.page_bytes import RowCodec, fingerprint_of
from jinfer.kv_cache.disk.archive import DiskCache
from jinfer.kv_cache.disk.checkpoints import checkpointer
from jinfer.kv_cache.disk.entries import PAGES, SNAPSHOTS
from jinfer.kv_cache.disk.folder import Folder, make_folder
from jinfer.kv_cache.disk.named import check_name
from jinfer.kv_cache.disk.tasks import DiskTask, Pieces, Result
from jinfer.kv_cache.prefix import PrefixCache, PrefixMatch
from jinfer.kv_cache.scopes import NO_OWNER
from jinfer.ops.kv_cache import PAGE_TOKENS
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.planner.plan import MIB, Plan
from jinfer.weights.content_hash import ContentHash
from jinfer.weights.stamps import Stamps

log = logging.getLogger(__name__)

_GLANCE_SECONDS = 0.1  # between two looks at the deadline
_HASH_SECONDS = 240  # the longest wait for the hash of the model's files, which the watchdog may take for a hang


class SlotActionResult(NamedTuple):
    """What a slot action has done."""

    tokens: int
    bytes: int
    seconds: float


class Caller(Protocol):
    """`Engine.call`"""

    def __call__(self, function: Callable[[EngineCore | None], Result], wake: bool = True) -> Result: ...


class ConversationStore:
    """A slot stands for the conversation of the `owner` that last ran in it.

    Any thread but the engine's may call the actions.
    """

    call: Caller

    def __init__(self, plan: Plan, model_options: ModelOptions, options: EngineOptions, stamps: Stamps) -> None:
        self._plan, self._model_options, self._options = plan, model_options, options
        self._path = Path(options.slot_save_path).expanduser() if options.slot_save_path else None
        self._stamps = stamps
        self._hash: ContentHash | None = None
        self._slots: dict[tuple[str, int], list[int]] = {}  # by owner and slot
        self._one_action, self._deadline = threading.Lock(), math.inf
        self._archive: DiskCache | None = None
        self._cache: PrefixCache | None = None
        self._action: DiskTask[Any] | None = None
        if self._path and jax.process_count() > 1:
            raise RequestError("--slot-save-path needs a model on one host, since no host of several has a whole page")
        if self._path:
            with _explained(RequestError, "--slot-save-path cannot be used"):
                make_folder(self._path)

    @property
    def is_saving(self) -> bool:
        return self._path is not None

    def give_version_1_to(self, heir: str) -> None:
        """Names the owner of the saves that were made before there were owners. Call it before any request."""
        if self._archive:
            self._archive.give_version_1_to(heir)

    def save(self, slot: int, filename: str, owner: str = NO_OWNER) -> SlotActionResult:
        """Under a name, which keeps it from eviction. The bytes are those that were not on disk already."""
        archive, began = self._check(slot), time.perf_counter()
        check_name(filename)
        with self._one_action, _explained(UnavailableError, f"{filename!r} cannot be saved"):
            tokens = self._slots.get((owner, slot), [])
            amount = self._carry_out(lambda: archive.save_as(filename, owner, self._cache, tokens), wake=False)
        return SlotActionResult(*amount, time.perf_counter() - began)

    def restore(self, slot: int, filename: str, owner: str = NO_OWNER) -> SlotActionResult:
        """Brings a named save into the prefix cache. The bytes are those that the cache lacked."""
        archive, began = self._check(slot), time.perf_counter()
        check_name(filename)

        def start() -> Pieces[tuple[list[int], int]]:
            assert self._cache
            return archive.restore_from(filename, owner, self._cache, self._plan.context)

        with self._one_action, _explained(UnavailableError, f"{filename!r} cannot be restored"):
            tokens, read = self._carry_out(start, wake=True)
            self._slots[owner, slot] = tokens
        return SlotActionResult(len(tokens), read, time.perf_counter() - began)

    def erase(self, slot: int, owner: str = NO_OWNER) -> SlotActionResult:
        """From memory, as far as no other conversation shares it. What is on disk stays."""
        _, began = self._check(slot), time.perf_counter()

        def erase(_: EngineCore | None) -> int:
            tokens = self._slots.pop((owner, slot), [])
            if self._cache:
                self._cache.erase(tokens)
            return len(tokens)

        return SlotActionResult(self.call(erase, wake=False), 0, time.perf_counter() - began)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """While the engine closes. From now on a save has a deadline, even one that a sleep has begun."""
        self._deadline = min(self._deadline, time.monotonic() + self._options.slot_save_seconds)
        yield
        if self._archive:
            self._archive.close()
        if self._hash:
            self._hash.stop()
        self._action = self._cache = None  # an engine that has failed never detaches

    def attach(self, steps: EngineCore) -> None:
        if self._path:
            self._archive = self._archive or self._open_archive(self._path, steps)
            self._cache, scheduler = steps.scheduler.cache, steps.scheduler
            scheduler.recall, scheduler.on_release = self._recall, self._remember
            with _skipped("the saved conversations cannot be listed"):
                DiskTask(self._archive.refresh()).work()

    def detach(self) -> None:
        """An action that is under way starts again, without this cache."""
        if self._action:
            self._action.drop()
        self._store()
        self._action = self._cache = None

    def _store(self) -> None:
        if not (self._archive and self._cache and self._archive.is_open):
            return
        began, task = time.perf_counter(), DiskTask(self._archive.save_all(self._cache))
        content_hash = self._archive.folder.content_hash
        with _skipped(f"not all conversations could be saved in {self._path}"):
            hash_deadline = time.monotonic() + _HASH_SECONDS
            while time.monotonic() < self._deadline and not task.work(_GLANCE_SECONDS):
                if not content_hash.done() and time.monotonic() > hash_deadline:
                    raise OSError("the model's files are still being hashed")
            if not task.is_done:
                task.drop()
                log.warning("--slot-save-seconds has run out, so only the most recent conversations may be saved")
            elif task.result:
                log.info("saved %.0f MiB of conversations in %.1f s", task.result / MIB, time.perf_counter() - began)

    def _open_archive(self, path: Path, steps: EngineCore) -> DiskCache:
        packings = {PAGES: RowCodec(steps.pools, len(steps.runner.pools))}
        if steps.scheduler.cache.snapshots:
            packings[SNAPSHOTS] = RowCodec(steps.states, len(steps.runner.states))
        meshes = [part.mesh for part in steps.pools]
        budget = math.inf if self._options.slot_save_size < 0 else self._options.slot_save_size * MIB
        with _explained(RequestError, "--slot-save-path cannot be used"):
            fingerprint = fingerprint_of(self._plan, self._model_options, meshes, packings)
            self._hash = ContentHash(self._stamps)
            folder = Folder(path, fingerprint, self._hash.future, budget)
            archive = DiskCache(folder, PAGE_TOKENS, packings)
            checkpointer()  # now, rather than in the first request's time
        # `atexit` is too late for Orbax, whose thread pools have ended by then. They end by this same hook.
        threading._register_atexit(_at_exit, weakref.ref(self))  # type: ignore[attr-defined]
        return archive

    def _recall(self, tokens: list[int], hit: PrefixMatch) -> DiskTask[None] | None:
        archive, cache = self._archive, self._cache
        if not (archive and cache and archive.is_open and archive.has_more(cache, tokens, hit)):
            return None

        def restore() -> Pieces[None]:
            with _skipped("a saved conversation cannot be restored"):
                began = time.perf_counter()
                if read := (yield from archive.restore(cache, tokens)):
                    log.info("restored %.0f MiB of a conversation in %.1f s", read / MIB, time.perf_counter() - began)

        return DiskTask(restore())

    def _remember(self, sequence: Sequence) -> None:
        slot = sequence.request.slot if 0 <= sequence.request.slot < self._plan.parallel else sequence.slot
        self._slots[sequence.request.owner, slot] = sequence.keys[: sequence.computed * sequence.shares]

    def _check(self, slot: int) -> DiskCache:
        if not self._archive:
            raise RequestError("slot actions need --slot-save-path")
        if type(slot) is not int or not 0 <= slot < self._plan.parallel:
            raise RequestError(f"the slot must be from 0 to {self._plan.parallel - 1}, not {slot!r:.80}")
        return self._archive

    def _carry_out(self, start: Callable[[], Pieces[Result]], wake: bool) -> Result:
        """A piece at a time between the engine's steps. This thread does the waiting."""

        def work(_: EngineCore | None) -> DiskTask[Result]:
            task, self._action = self._action or DiskTask(start()), None
            if not task.work(0):
                self._action = task
            return task

        self.call(lambda _: setattr(self, "_action", None), wake=False)  # that of a caller who was interrupted
        while not (task := self.call(work, wake)).is_done:
            task.wait()
        return task.result


def _at_exit(reference: "weakref.ref[ConversationStore]") -> None:
    """Saves for a program that ends without closing its model, which other threads may still be using."""
    if (conversations := reference()) and conversations._archive and conversations._archive.is_open:
        with conversations.closing(), contextlib.suppress(JinferError):
            conversations.call(lambda _: conversations._store(), wake=False)


@contextlib.contextmanager
def _explained(kind: type[JinferError], what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"{what}: {error}") from None


@contextlib.contextmanager
def _skipped(what: str) -> Iterator[None]:
    """The disk only saves time, so the engine goes on without it."""
    try:
        yield
    except OSError as error:
        log.warning("%s: %s", what, str(error))

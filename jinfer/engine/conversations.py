"""Keeps the prefix cache on disk across a sleep or a restart, and carries out llama-server's slot actions."""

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
from jinfer.kv_cache.disk.cache import DiskCache
from jinfer.kv_cache.disk.checkpoints import checkpointer
from jinfer.kv_cache.disk.directory import CacheDirectory, make_directory
from jinfer.kv_cache.disk.entries import PAGES, SNAPSHOTS
from jinfer.kv_cache.disk.named_saves import check_name
from jinfer.kv_cache.disk.tasks import DiskCoroutine, DiskTask, Result
from jinfer.kv_cache.prefix_cache import PrefixCache, PrefixMatch
from jinfer.kv_cache.scopes import NO_OWNER
from jinfer.ops.kv_cache import PAGE_TOKENS
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.planner.plan import MIB, Plan
from jinfer.weights.content_hash import ContentHash
from jinfer.weights.file_watcher import FileWatcher

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1  # between two checks of the deadline
_HASH_SECONDS = 240  # the longest wait for the hash of the model's files, which the watchdog may take for a hang


class SlotActionResult(NamedTuple):
    """What a slot action has done."""

    tokens: int
    bytes: int
    seconds: float


class Caller(Protocol):
    """The type of `Engine.call`."""

    def __call__(self, function: Callable[[EngineCore | None], Result], wake: bool = True) -> Result: ...


class ConversationStore:
    """Connects the engine to the disk cache. It is the scheduler's `DiskStore`.

    In `save`, `restore` and `erase`, a slot stands for the conversation of the `owner` that last ran in it. Any thread
    but the engine's may call those three.
    """

    call: Caller

    def __init__(
        self, plan: Plan, model_options: ModelOptions, options: EngineOptions, file_watcher: FileWatcher
    ) -> None:
        self._plan = plan
        self._model_options = model_options
        self._options = options
        self._path = Path(options.slot_save_path).expanduser() if options.slot_save_path else None
        self._file_watcher = file_watcher
        self._hash: ContentHash | None = None
        self._slots: dict[tuple[str, int], list[int]] = {}  # by owner and slot
        self._action_lock = threading.Lock()
        self._deadline = math.inf  # for saving, once the engine closes
        self._disk: DiskCache | None = None
        self._cache: PrefixCache | None = None
        self._action: DiskTask[Any] | None = None
        if self._path and jax.process_count() > 1:
            raise RequestError("--slot-save-path needs a model on one host, since no host of several has a whole page")
        if self._path:
            with _raise_as(RequestError, "--slot-save-path cannot be used"):
                make_directory(self._path)

    @property
    def is_saving(self) -> bool:
        return self._path is not None

    def give_version_1_to(self, owner: str) -> None:
        """Names the owner of the saves that were made before there were owners. Call it before any request."""
        if self._disk:
            self._disk.give_version_1_to(owner)

    def save(self, slot: int, filename: str, owner: str = NO_OWNER) -> SlotActionResult:
        """Saves a slot under a name, which protects it from eviction. It counts the bytes not yet on disk."""
        disk = self._check(slot)
        began = time.perf_counter()
        check_name(filename)
        with self._action_lock, _raise_as(UnavailableError, f"{filename!r} cannot be saved"):
            tokens = self._slots.get((owner, slot), [])
            amount = self._run_action(lambda: disk.save_as(filename, owner, self._cache, tokens), wake=False)
        return SlotActionResult(*amount, time.perf_counter() - began)

    def restore(self, slot: int, filename: str, owner: str = NO_OWNER) -> SlotActionResult:
        """Loads a named save into the prefix cache. It counts the bytes that the cache lacked."""
        disk = self._check(slot)
        began = time.perf_counter()
        check_name(filename)

        def start() -> DiskCoroutine[tuple[list[int], int]]:
            assert self._cache
            return disk.restore_from(filename, owner, self._cache, self._plan.context)

        with self._action_lock, _raise_as(UnavailableError, f"{filename!r} cannot be restored"):
            tokens, read = self._run_action(start, wake=True)
            self._slots[owner, slot] = tokens
        return SlotActionResult(len(tokens), read, time.perf_counter() - began)

    def erase(self, slot: int, owner: str = NO_OWNER) -> SlotActionResult:
        """Erases a slot's conversation from memory, as far as no other shares it. What is on disk stays."""
        self._check(slot)
        began = time.perf_counter()

        def erase(_: EngineCore | None) -> int:
            tokens = self._slots.pop((owner, slot), [])
            if self._cache:
                self._cache.erase(tokens)
            return len(tokens)

        return SlotActionResult(self.call(erase, wake=False), 0, time.perf_counter() - began)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Wraps the engine's closing. From now on a save has a deadline, even one that a sleep has begun."""
        self._deadline = min(self._deadline, time.monotonic() + self._options.slot_save_seconds)
        yield
        if self._disk:
            self._disk.close()
        if self._hash:
            self._hash.stop()
        # An engine that has failed never detaches.
        self._action = None
        self._cache = None

    def attach(self, core: EngineCore) -> None:
        """Connects to a new, empty prefix cache: at the start, and after each wake."""
        if self._path:
            self._disk = self._disk or self._open_disk(self._path, core)
            self._cache = core.scheduler.cache
            core.scheduler.disk = self
            with _log_and_skip("the saved conversations cannot be listed"):
                DiskTask(self._disk.refresh()).run()

    def detach(self) -> None:
        """Saves the prefix cache before it is freed. A slot action that is under way starts again without it."""
        if self._action:
            self._action.cancel()
        self._store()
        self._action = None
        self._cache = None

    def prefetch(self, keys: list[int], match: PrefixMatch) -> DiskTask[None] | None:
        disk = self._disk
        cache = self._cache
        if not (disk and cache and disk.is_open and disk.has_longer_prefix(cache, keys, match)):
            return None

        def restore() -> DiskCoroutine[None]:
            with _log_and_skip("a saved conversation cannot be restored"):
                began = time.perf_counter()
                read = yield from disk.restore(cache, keys)
                if read:
                    log.info("restored %.0f MiB of a conversation in %.1f s", read / MIB, time.perf_counter() - began)

        return DiskTask(restore())

    def remember(self, sequence: Sequence) -> None:
        slot = sequence.request.slot if 0 <= sequence.request.slot < self._plan.parallel else sequence.slot
        self._slots[sequence.request.owner, slot] = sequence.keys[: sequence.computed] if sequence.uses_cache else []

    def _store(self) -> None:
        if not (self._disk and self._cache and self._disk.is_open):
            return
        began = time.perf_counter()
        task = DiskTask(self._disk.save_all(self._cache))
        content_hash = self._disk.directory.content_hash
        with _log_and_skip(f"not all conversations could be saved in {self._path}"):
            hash_deadline = time.monotonic() + _HASH_SECONDS
            while time.monotonic() < self._deadline and not task.run(_POLL_SECONDS):
                if not content_hash.done() and time.monotonic() > hash_deadline:
                    raise OSError("the model's files are still being hashed")
            if not task.is_done:
                task.cancel()
                log.warning("--slot-save-seconds has run out, so only the most recent conversations may be saved")
            elif task.result:
                log.info("saved %.0f MiB of conversations in %.1f s", task.result / MIB, time.perf_counter() - began)

    def _open_disk(self, path: Path, core: EngineCore) -> DiskCache:
        executor = core.executor
        codecs = {PAGES: RowCodec(executor.page_storage.parts, len(executor.runner.kv_caches))}
        if core.scheduler.cache.snapshots:
            codecs[SNAPSHOTS] = RowCodec(executor.state_storage.parts, len(executor.runner.states))
        meshes = [part.mesh for part in executor.page_storage.parts]
        budget = math.inf if self._options.slot_save_size < 0 else self._options.slot_save_size * MIB
        with _raise_as(RequestError, "--slot-save-path cannot be used"):
            fingerprint = fingerprint_of(self._plan, self._model_options, meshes, codecs)
            self._hash = ContentHash(self._file_watcher)
            directory = CacheDirectory(path, fingerprint, self._hash.future, budget)
            disk = DiskCache(directory, PAGE_TOKENS, codecs)
            checkpointer()  # now, rather than in the first request's time
        # `atexit` is too late for Orbax, whose thread pools have ended by then. They end by this same hook.
        threading._register_atexit(_at_exit, weakref.ref(self))  # type: ignore[attr-defined]
        return disk

    def _check(self, slot: int) -> DiskCache:
        if not self._disk:
            raise RequestError("slot actions need --slot-save-path")
        if type(slot) is not int or not 0 <= slot < self._plan.parallel:
            raise RequestError(f"the slot must be from 0 to {self._plan.parallel - 1}, not {slot!r:.80}")
        return self._disk

    def _run_action(self, start: Callable[[], DiskCoroutine[Result]], wake: bool) -> Result:
        """Runs a slot action a piece at a time, between the engine's steps. This thread waits for the disk."""

        def work(_: EngineCore | None) -> DiskTask[Result]:
            task = self._action or DiskTask(start())
            self._action = None
            if not task.run(0):
                self._action = task
            return task

        self.call(lambda _: setattr(self, "_action", None), wake=False)  # that of a caller who was interrupted
        while not (task := self.call(work, wake)).is_done:
            task.wait()
        return task.result


def _at_exit(reference: "weakref.ref[ConversationStore]") -> None:
    """Saves for a program that ends without closing its model, which other threads may still be using."""
    conversations = reference()
    if conversations and conversations._disk and conversations._disk.is_open:
        with conversations.closing(), contextlib.suppress(JinferError):
            conversations.call(lambda _: conversations._store(), wake=False)


@contextlib.contextmanager
def _raise_as(kind: type[JinferError], what: str) -> Iterator[None]:
    """Turns an OSError into an error of this kind."""
    try:
        yield
    except OSError as error:
        raise kind(f"{what}: {error}") from None


@contextlib.contextmanager
def _log_and_skip(what: str) -> Iterator[None]:
    """Logs an OSError. The disk only saves time, so the engine goes on without it."""
    try:
        yield
    except OSError as error:
        log.warning("%s: %s", what, str(error))

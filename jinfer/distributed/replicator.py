"""Repeats host 0's device calls on the followers whose devices they concern.

While the programs are built, all hosts make the same calls by themselves, so they give the same handles to the same
arrays. After that only host 0 decides anything, since its scheduler looks at the clock. It sends each call with the
NumPy arrays in full, the handles of the device arrays, and the handles of the arrays that it has freed meanwhile.
"""

import collections
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from jinfer.distributed.transport import Transport
from jinfer.distributed.wire import Frame
from jinfer.errors import JinferError

log = logging.getLogger(__name__)

Hosts = frozenset[int]
Operation = Callable[[list[Any]], Any]  # It maps the leaves of its arguments to a tree of arrays.

_LEADER: Hosts = frozenset([0])
_MAX_FREED_PER_FRAME = 1 << 15  # This keeps a frame below its size limit.


class _TrackedArray(NamedTuple):
    handle: int
    hosts: Hosts


class CallReplicator:
    """Makes followers run the operations that host 0 calls, and keep their results for as long as host 0 does."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._is_leading = False
        self._operations: list[tuple[Operation, Hosts]] = []
        self._next_handle = 0
        self._arrays: dict[int, Any] = {}  # By handle: the arrays on a follower, and weak references on host 0.
        self._tracked: dict[int, _TrackedArray] = {}  # Host 0's arrays, by `id`.
        self._freed: dict[int, collections.deque[int]] = collections.defaultdict(collections.deque)  # By host.

    def replicate(self, operation: Operation, hosts: Hosts) -> Operation:
        """Wraps an operation, so that a call on host 0 runs it on all these hosts."""
        index = len(self._operations)
        self._operations.append((operation, hosts))

        def call(leaves: list[Any]) -> Any:
            if self._is_leading:
                self._send(hosts, "call", index, leaves)
            return self._call(index, leaves)

        return operation if hosts == _LEADER else call

    def register(self, leaves: Sequence[Any], hosts: Hosts) -> None:
        """Gives handles to device arrays that lie on these hosts. Those that only host 0 has need none."""
        if hosts == _LEADER:
            return
        for handle, leaf in enumerate(leaves, self._next_handle):
            if isinstance(leaf, np.ndarray | np.generic | jax.ShapeDtypeStruct):
                continue
            if self.transport.index == 0:
                self._track(leaf, handle, hosts)
            elif self.transport.index in hosts:
                self._arrays[handle] = leaf
        self._next_handle += len(leaves)

    def hosts_of(self, leaf: Any) -> Hosts:
        """Returns the hosts that have an array, as far as host 0 knows."""
        tracked = self._tracked.get(id(leaf))
        return tracked.hosts if tracked else _LEADER

    def fetch(self, leaf: Any, only_wait: bool = False) -> np.ndarray:
        """Copies a replicated array from a follower to host 0, or only waits until it has been computed."""
        host = min(self.hosts_of(leaf))
        self._send(frozenset([host]), "wait" if only_wait else "fetch", 0, [leaf])
        return self.transport.receive(host).arrays[0]

    def lead(self) -> None:
        """Waits until the followers have built their programs too. From then on, host 0's calls are sent to them."""
        self._barrier()
        self._is_leading = True

    def follow(self, check_files: Callable[[], None] = lambda: None) -> NoReturn:
        """Repeats host 0's calls, for as long as `check_files` finds this host's weights unchanged."""
        self._barrier()
        log.info("ready: following host 0")
        while True:
            frame = self.transport.receive(0)
            check_files()
            self._execute(frame)

    def _barrier(self) -> None:
        counts = self.transport.all_gather([len(self._operations), self._next_handle])
        if any(count != counts[0] for count in counts):
            raise JinferError("the hosts have built different programs, so their installations must differ")

    def _execute(self, frame: Frame) -> None:
        index, self._next_handle, handles, freed = frame.body
        for handle in freed:
            self._arrays.pop(handle, None)
        sent = iter(frame.arrays)
        leaves: list[Any] = [next(sent) if handle is None else self._arrays[handle] for handle in handles]
        if frame.kind == "call":
            self._call(index, leaves)
            return
        array = leaves[0].block_until_ready()
        answer = array if frame.kind == "fetch" else True
        self.transport.send([0], Frame("array", arrays=[np.asarray(answer)]))

    def _call(self, index: int, leaves: list[Any]) -> Any:
        operation, hosts = self._operations[index]
        results = operation(leaves)
        self.register(jax.tree.leaves(results), hosts)
        return results

    def _send(self, hosts: Hosts, kind: str, index: int, leaves: list[Any]) -> None:
        tracked = [self._tracked.get(id(leaf)) for leaf in leaves]
        handles = [entry.handle if entry else None for entry in tracked]
        arrays = [np.asarray(leaf) for leaf, handle in zip(leaves, handles, strict=True) if handle is None]
        for host in hosts - _LEADER:
            pending = self._freed[host]
            freed = [pending.popleft() for _ in range(min(len(pending), _MAX_FREED_PER_FRAME))]
            self.transport.send([host], Frame(kind, [index, self._next_handle, handles, freed], arrays))

    def _track(self, leaf: Any, handle: int, hosts: Hosts) -> None:
        """Records an array's handle on host 0, and has the followers free theirs once the array is garbage."""
        identity = id(leaf)

        def on_free(_: Any) -> None:  # Any thread may run this.
            self._tracked.pop(identity, None)
            del self._arrays[handle]
            for host in hosts - _LEADER:
                self._freed[host].append(handle)

        self._tracked[identity] = _TrackedArray(handle, hosts)
        self._arrays[handle] = weakref.ref(leaf, on_free)

"""The first host's calls, repeated on the followers whose devices they concern.

While the programs are built, all hosts make the same calls by themselves, so they give the same numbers to the same
arrays. After that only the first host decides anything, since its scheduler looks at the clock. It sends each call
with NumPy's arrays in full and the devices' by number, and with the numbers of those that it has dropped since.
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

_MOST_DROPPED = 1 << 15  # in one message, which keeps it below the limit

Hosts = frozenset[int]
Operation = Callable[[list[Any]], Any]  # from the leaves of its arguments to a tree of arrays


class _Known(NamedTuple):
    number: int
    hosts: Hosts


class CallReplicator:
    def __init__(self, link: Transport) -> None:
        self.link, self._is_leading = link, False
        self._operations: list[tuple[Operation, Hosts]] = []
        self._next = 0
        self._arrays: dict[int, Any] = {}  # by number: a follower's arrays, or the first host's weak references
        self._known: dict[int, _Known] = {}  # the first host's arrays, by identity
        self._dropped: dict[int, collections.deque[int]] = collections.defaultdict(collections.deque)

    def share(self, operation: Operation, hosts: Hosts) -> Operation:
        """The operation, as one that all these hosts carry out."""
        index = len(self._operations)
        self._operations.append((operation, hosts))

        def call(leaves: list[Any]) -> Any:
            if self._is_leading:
                self._send(hosts, "call", index, leaves)
            return self._call(index, leaves)

        return operation if hosts == {0} else call

    def enrol(self, leaves: Sequence[Any], hosts: Hosts) -> None:
        """Gives numbers to arrays of these hosts. Those that the first has alone need none."""
        if hosts == {0}:
            return
        for number, leaf in enumerate(leaves, self._next):
            if isinstance(leaf, np.ndarray | np.generic | jax.ShapeDtypeStruct):
                continue
            if self.link.index == 0:
                self._known[id(leaf)] = _Known(number, hosts)
                self._arrays[number] = weakref.ref(leaf, self._forgetter(id(leaf), number, hosts))
            elif self.link.index in hosts:
                self._arrays[number] = leaf
        self._next += len(leaves)

    def hosts_of(self, leaf: Any) -> Hosts:
        """Those that the first host knows to have an array."""
        return known.hosts if (known := self._known.get(id(leaf))) else frozenset([0])

    def fetch(self, leaf: Any, only_wait: bool = False) -> np.ndarray:
        """Waits for a whole array of a follower's."""
        host = min(self.hosts_of(leaf))
        self._send(frozenset([host]), "wait" if only_wait else "fetch", 0, [leaf])
        return self.link.receive(host).arrays[0]

    def lead(self) -> None:
        """The programs are built. It waits until the followers' are."""
        self._await_others()
        self._is_leading = True

    def follow(self, check_files: Callable[[], None] = lambda: None) -> NoReturn:
        """Repeats the first host's calls, for as long as `check_files` finds this host's weights unchanged."""
        self._await_others()
        log.info("ready: following host 0")
        while True:
            message = self.link.receive(0)
            check_files()
            self._obey(message)

    def _await_others(self) -> None:
        counts = self.link.gather([len(self._operations), self._next])
        if counts != counts[:1] * len(counts):
            raise JinferError("the hosts have built different programs, so their installations must differ")

    def _obey(self, message: Frame) -> None:
        (index, self._next, numbers, dropped), sent = message.body, iter(message.arrays)
        for number in dropped:
            self._arrays.pop(number, None)
        leaves: list[Any] = [next(sent) if number is None else self._arrays[number] for number in numbers]
        if message.kind == "call":
            self._call(index, leaves)
        else:
            array = leaves[0].block_until_ready()
            self.link.send([0], Frame("array", None, [np.asarray(array if message.kind == "fetch" else True)]))

    def _call(self, index: int, leaves: list[Any]) -> Any:
        operation, hosts = self._operations[index]
        results = operation(leaves)
        self.enrol(jax.tree.leaves(results), hosts)
        return results

    def _send(self, hosts: Hosts, kind: str, index: int, leaves: list[Any]) -> None:
        numbers = [known.number if (known := self._known.get(id(leaf))) else None for leaf in leaves]
        arrays = [np.asarray(leaf) for leaf, number in zip(leaves, numbers, strict=True) if number is None]
        for host in hosts - {0}:
            queue = self._dropped[host]
            dropped = [queue.popleft() for _ in range(min(len(queue), _MOST_DROPPED))]
            self.link.send([host], Frame(kind, [index, self._next, numbers, dropped], arrays))

    def _forgetter(self, identity: int, number: int, hosts: Hosts) -> Callable[[Any], None]:
        def forget(_: Any) -> None:  # any thread may run it
            self._known.pop(identity, None)
            del self._arrays[number]
            for host in hosts - {0}:
                self._dropped[host].append(number)

        return forget

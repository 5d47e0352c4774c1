"""A step's batch, in the form that each mesh takes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jinfer.executor.mesh import DeviceMesh
from jinfer.ops.batch import Batch, Chunk, pack
from jinfer.ops.token_buffer import DeviceTokenBuffer, feed
from jinfer.planner.plan import Plan


class Bucket(NamedTuple):
    """Programs are compiled once for each."""

    size: int
    decoding: bool


class BatchBuilder:
    """`home` has the tape."""

    def __init__(self, plan: Plan, home: DeviceMesh) -> None:
        self._plan, self.home = plan, home
        self._feeds: dict[int, Any] = {}

    def pack(self, chunks: Sequence[Chunk], bucket: Bucket, mesh: DeviceMesh) -> Batch:
        backend = mesh.backend if bucket.decoding else mesh.prefill_backend
        return pack(chunks, bucket.size, self._plan.parallel, self._plan.pages, backend, not bucket.decoding)

    def allow_unread(self, bucket: Bucket) -> None:
        tape = DeviceTokenBuffer.shapes(self._plan.parallel, self._plan.context)
        self._feeds[bucket.size] = self.home.compile(_feed, _fed_part(self.pack([], bucket, self.home)), tape).run

    def feed(self, batch: Batch, tape: DeviceTokenBuffer) -> Any:
        return self._feeds[len(batch.tokens)](_fed_part(batch), tape)


class MeshBatches:
    """The `tape` fills in unread chunks."""

    def __init__(
        self, packer: BatchBuilder, chunks: Sequence[Chunk], bucket: Bucket, tape: DeviceTokenBuffer | None
    ) -> None:
        self._packer, self._chunks, self.bucket = packer, chunks, bucket
        self._made: dict[DeviceMesh, Batch] = {}
        self._fed = tape and packer.feed(packer.pack(chunks, bucket, packer.home), tape)

    def on(self, mesh: DeviceMesh, upload: bool = False) -> Batch:
        """It is worth the `upload` where many programs will read it."""
        if mesh not in self._made:
            batch = self._packer.pack(self._chunks, self.bucket, mesh)
            batch = batch.replace(**mesh.take(self._fed, self._packer.home)) if self._fed else batch
            self._made[mesh] = mesh.put(batch) if upload else batch
        return self._made[mesh]


def _fed_part(batch: Batch) -> dict[str, Any]:
    return {"tokens": batch.tokens, "coordinates": batch.coordinates, "spans": batch.spans}


def _feed(part: dict[str, Any], tape: DeviceTokenBuffer) -> dict[str, Any]:
    return _fed_part(feed(Batch(**part, pages=None, rows=None), tape))  # type: ignore[arg-type]

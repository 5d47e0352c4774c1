"""What all back ends have in common, and the binding of the CPU kernels."""

import json

import jax
import numpy as np
import pytest

from jinfer.backends import cpu
from jinfer.backends.base import ReferenceBackend
from jinfer.backends.pallas.backend import PallasBackend
from jinfer.backends.pallas.catalogue import Kernel
from jinfer.backends.registry import available_backends, backend_from_json
from jinfer.ops.batch import BatchRows
from jinfer.ops.hyper_connections import scaled_silu
from pallas_kernels.target import Target

X = np.ones((1, 4), np.float32)


def test_another_host_rebuilds_each_back_end():
    proven = frozenset(map(Kernel.named, ["experts", "tensor-core attention 64 2 f16 f16"]))
    gpus = [PallasBackend(target=Target(capability=75), proven=proven), PallasBackend(target=Target(interpret=True))]
    backends = [*available_backends(jax.devices("cpu")[0]), *gpus]
    assert [backend_from_json(json.loads(json.dumps(backend.to_json()))) for backend in backends] == backends
    assert len(set(backends)) == len(backends)


def test_an_op_runs_on_the_back_end_of_its_batch_in_a_named_scope():
    class Doubling(ReferenceBackend):
        def scaled_silu(self, x, scale, rows):
            return 2 * x

    rows = BatchRows(np.int32(1), Doubling())
    program = jax.jit(lambda x: scaled_silu(x, 1.0, rows=rows))
    np.testing.assert_array_equal(program(X), 2 * X)
    assert "/scaled_silu/mul" in program.lower(X).as_text(debug_info=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X, "factor": 1}, TypeError, "takes count, x, out, scale, not"),
        ({"x": X.astype(np.float16), "scale": 1}, jax.errors.JaxRuntimeError, "expected F32 but got F16"),
    ],
)
def test_a_cpu_kernel_refuses_a_wrong_name_or_type(arguments, error, message):
    out = jax.ShapeDtypeStruct(X.shape, X.dtype)
    with pytest.raises(error, match=message):
        jax.block_until_ready(cpu.call("scaled_silu", cpu.levels()[0], 1, count=np.int32(1), out=out, **arguments))

"""The interpreter must see what it claims to, and its instructions must mean what the hardware's do."""

import jax
import numpy as np
import pytest
from jax.experimental.mosaic import gpu as mgpu

from pallas_kernels.target import Target
from pallas_kernels.threads.control import block_index, loop, shuffle_xor, thread_index, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import barrier, load, store
from pallas_kernels.threads.tensor_cores import mma

NUMBERS = np.arange(256, dtype=np.int32)


def run(body):
    out = jax.ShapeDtypeStruct((256,), np.int32)
    return np.asarray(launch(body, 2, [NUMBERS], [out], Target(interpret=True), shared=128)[0])


def own():
    return block_index() * 128 + thread_index()


def reverse(x, out, shared, wait=barrier):
    store(shared, thread_index(), load(x, own()))
    wait()
    store(out, own(), load(shared, 127 - thread_index()))


def test_a_barrier_orders_shared_memory():
    np.testing.assert_array_equal(run(reverse), NUMBERS.reshape(2, -1)[:, ::-1].ravel())


def test_each_thread_runs_its_own_loop():
    def triangle(x, out, shared):
        store(out, own(), [loop(0, own() & 7, 1, lambda i, total: total + i, np.int32(0))])

    np.testing.assert_array_equal(run(triangle), NUMBERS % 8 * (NUMBERS % 8 - 1) // 2)


def overwrite_too_early(x, out, shared):
    reverse(x, out, shared)
    store(shared, thread_index(), [thread_index()])


FAULTS = [
    ("reads what another writes", lambda *refs: reverse(*refs, wait=lambda: None)),
    ("writes what another reads", overwrite_too_early),
    ("writes what another writes", lambda x, out, _: store(out, thread_index(), [block_index()])),
    ("reads what another writes", lambda x, out, _: (store(out, own(), [own()]), barrier(), load(out, own() ^ 128))),
    ("out of bounds", lambda x, out, _: store(out, own(), load(x, own() + 1))),
    ("out of bounds", lambda x, out, _: store(out, own(), load(x, own() - 1))),
    ("out of bounds", lambda x, out, shared: store(shared, own(), [own()])),
    ("writes to an input", lambda x, out, _: store(x, own(), [own()])),
    ("divergence", lambda *_: when(thread_index() < 64)(barrier)),
    ("divergence", lambda x, out, _: when(thread_index() < 48)(lambda: store(out, own(), [shuffle_xor(own(), 1)]))),
]


@pytest.mark.parametrize(("complaint", "body"), FAULTS)
def test_faults_are_found(complaint, body):
    def faulty(*refs):
        body(*refs)

    with pytest.raises(Exception, match=f"faulty: .*{complaint}"):
        run(faulty)


def registers_of(array, layout):
    """[thread, what it holds], by Mosaic's own description of a layout."""
    tiled = np.zeros(layout.tiling.tile_shape(array.shape), array.dtype)
    for index in np.ndindex(array.shape):
        tiled[layout.tiling.tile_indices(index)] = array[index]
    warps = [axis for axis in layout.warp_dims if isinstance(axis, int)]
    ordered = np.moveaxis(tiled, [*warps, *layout.lane_dims], range(len(warps) + len(layout.lane_dims)))
    return np.tile(ordered.reshape(128 if warps else 32, -1), (1 if warps else 4, 1))


@pytest.mark.parametrize("capability", [75, 86])
@pytest.mark.parametrize(
    ("type", "operand", "sum", "terms"), [("f16", np.float16, np.float32, 16), ("s8", np.int8, np.int32, 32)]
)
def test_mma_spreads_its_operands_as_mosaic_does(capability, type, operand, sum, terms):
    rng = np.random.default_rng(0)
    layouts = mgpu.MMALayouts(operand)
    target = Target(capability, interpret=True)
    a = rng.integers(-9, 9, (64, terms)).astype(operand)
    b = rng.integers(-9, 9, (terms, 8)).astype(operand)
    c = rng.integers(-9, 9, (64, 8)).astype(sum)

    def multiply(a, b, c, out):
        operands = load(c, thread_index(), 16, dtype=sum), load(a, thread_index(), 16), load(b, thread_index(), 8)
        store(out, thread_index(), mma(*operands, target, type))

    inputs = [registers_of(a, layouts.lhs), registers_of(b, layouts.rhs), registers_of(c, layouts.acc)]
    (out,) = launch(multiply, 1, inputs, [jax.ShapeDtypeStruct((128, 4), sum)], target)
    np.testing.assert_array_equal(out, registers_of(c + a.astype(sum) @ b.astype(sum), layouts.acc))


def test_a_kernel_can_be_mapped_and_lowers_for_a_gpu():
    def add_reversed(x, out, shared):
        store(shared, thread_index(), load(x, own()))
        barrier()
        store(out, own(), [load(out, own())[0] + load(shared, 127 - thread_index())[0]])

    def mapped(target):
        return jax.jit(jax.vmap(lambda x: launch(add_reversed, 2, [x], [x], target, shared=128)[0]))

    rows = np.stack([NUMBERS, 2 * NUMBERS])
    np.testing.assert_array_equal(mapped(Target(interpret=True))(rows), np.outer([1, 2], np.repeat([127, 383], 128)))
    assert "mosaic_gpu" in mapped(Target()).trace(rows).lower(lowering_platforms=("cuda",)).as_text()

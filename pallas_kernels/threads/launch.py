"""Running a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.target import Target
from pallas_kernels.threads.interpreter import interpret

# Only with lane semantics is a scalar a register of each thread. The kernels place their own barriers.
_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
)


def launch(
    body: Callable[..., None],
    blocks: int,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    target: Target,
    shared: int = 0,
) -> list[Any]:
    """Runs `body(*inputs, *outputs)`, with a last argument of `shared` words of shared memory if there are any.

    Each argument is a pytree. An output that is an array changes in place; one that is a shape starts out undefined.
    """
    (ins, in_tree), (outs, out_tree) = jax.tree.flatten(list(inputs)), jax.tree.flatten(list(outputs))
    shapes = [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outs]

    def flat(*refs: Any) -> None:
        end = len(ins) + len(outs)
        trees = jax.tree.unflatten(in_tree, refs[: len(ins)]) + jax.tree.unflatten(out_tree, refs[len(ins) : end])
        body(*trees, *refs[end:])

    def run(ins: list[Any], given: list[Any]) -> list[Any]:
        return (interpret if target.interpret else _compile)(flat, body.__name__, blocks, ins, shapes, given, shared)

    given = [None if isinstance(out, jax.ShapeDtypeStruct) else out for out in outs]
    # A kernel addresses whole buffers, so under `vmap` it runs once for each slice.
    return jax.tree.unflatten(out_tree, jax.custom_batching.sequential_vmap(run)(ins, given))


def _compile(
    body: Callable[..., None], name: str, blocks: int, ins: list[Any], shapes: list[Any], given: list[Any], shared: int
) -> list[Any]:
    updated = [None if array is None else jax.new_ref(array) for array in given]

    def kernel(*refs: Any) -> None:
        rest = iter(refs[len(ins) :])
        outs = [next(rest) if ref is None else ref for ref in updated]
        body(*refs[: len(ins)], *outs, *rest)

    made = iter(
        plgpu.kernel(
            kernel,
            out_type=[shape for shape, array in zip(shapes, given, strict=True) if array is None],
            scratch_types=[plgpu.SMEM((shared,), jnp.int32)] if shared else [],
            compiler_params=_PARAMS,
            grid=(blocks,),
            grid_names=("block",),
            kernel_name=name,
        )(*ins)
    )
    return [next(made) if ref is None else jax.freeze(ref) for ref in updated]

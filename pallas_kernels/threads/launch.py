"""Launches a kernel, on a GPU or in the interpreter."""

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
    flat_inputs, input_tree = jax.tree.flatten(list(inputs))
    flat_outputs, output_tree = jax.tree.flatten(list(outputs))
    shapes = [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in flat_outputs]
    initial = [None if isinstance(output, jax.ShapeDtypeStruct) else output for output in flat_outputs]
    first_output = len(flat_inputs)
    first_shared = first_output + len(flat_outputs)

    def flat_body(*refs: Any) -> None:
        input_refs = jax.tree.unflatten(input_tree, refs[:first_output])
        output_refs = jax.tree.unflatten(output_tree, refs[first_output:first_shared])
        body(*input_refs, *output_refs, *refs[first_shared:])

    def run(flat_inputs: list[Any], initial: list[Any]) -> list[Any]:
        runner = interpret if target.interpret else _run_on_gpu
        return runner(flat_body, body.__name__, blocks, flat_inputs, shapes, initial, shared)

    # A kernel addresses whole buffers, so under `vmap` it runs once for each slice.
    results = jax.custom_batching.sequential_vmap(run)(flat_inputs, initial)
    return jax.tree.unflatten(output_tree, results)


def _run_on_gpu(
    body: Callable[..., None],
    name: str,
    blocks: int,
    inputs: list[Any],
    shapes: list[Any],
    initial: list[Any],
    shared: int,
) -> list[Any]:
    updated = [None if array is None else jax.new_ref(array) for array in initial]

    def kernel(*refs: Any) -> None:
        rest = iter(refs[len(inputs) :])
        outputs = [next(rest) if ref is None else ref for ref in updated]
        body(*refs[: len(inputs)], *outputs, *rest)

    function = plgpu.kernel(
        kernel,
        out_type=[shape for shape, array in zip(shapes, initial, strict=True) if array is None],
        scratch_types=[plgpu.SMEM((shared,), jnp.int32)] if shared else [],
        compiler_params=_PARAMS,
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=name,
    )
    created = iter(function(*inputs))
    return [next(created) if ref is None else jax.freeze(ref) for ref in updated]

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
    fresh = [isinstance(out, jax.ShapeDtypeStruct) for out in outs]

    def flat(*refs: Any) -> None:
        end = len(ins) + len(outs)
        body(
            *jax.tree.unflatten(in_tree, refs[: len(ins)]),
            *jax.tree.unflatten(out_tree, refs[len(ins) : end]),
            *refs[end:],
        )

    if target.interpret:
        return jax.tree.unflatten(out_tree, interpret(flat, body.__name__, blocks, ins, outs, shared))

    def merged(new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
        sources = iter(old), iter(new)
        return [next(sources[is_new]) for is_new in fresh]

    def kernel(*refs: Any) -> None:
        end = len(ins) + sum(fresh)
        flat(*refs[: len(ins)], *merged(refs[len(ins) : end], updated), *refs[end:])

    updated = [jax.new_ref(out) for out, is_new in zip(outs, fresh, strict=True) if not is_new]
    made = plgpu.kernel(
        kernel,
        out_type=[out for out, is_new in zip(outs, fresh, strict=True) if is_new],
        scratch_types=[plgpu.SMEM((shared,), jnp.int32)] if shared else [],
        compiler_params=_PARAMS,
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=body.__name__,
    )(*ins)
    return jax.tree.unflatten(out_tree, merged(made, [jax.freeze(ref) for ref in updated]))

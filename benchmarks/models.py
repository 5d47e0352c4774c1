"""The files that the benchmarks run."""

import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.synthetic import write
from jinfer.hub.files import replacing
from jinfer.hub.resolve import resolve
from jinfer.options.model import cache_folder


def smollm(size: str, type: str) -> Path:
    return resolve(hf_repo=f"HuggingFaceTB/SmolLM2-{size}-Instruct:{type}")


def smollm_q4_k_m(size: str) -> Path:
    """jinfer writes no K-quants, so llama.cpp makes this one."""
    path = cache_folder() / "benchmarks" / f"smollm2-{size}-q4_k_m.gguf"
    if not path.exists():
        import llama_cpp

        path.parent.mkdir(parents=True, exist_ok=True)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
        with replacing(path) as temporary:
            if llama_cpp.llama_model_quantize(bytes(smollm(size, "f16")), bytes(temporary), ctypes.byref(settings)):
                raise RuntimeError("llama.cpp could not quantize the model")
    return path


def synthetic(shape: str, mix: str, layers: int | None = None, mtp: bool = False) -> Path:
    """Real shapes and types, with random weights."""
    name = f"synthetic-{shape}{f'-{layers}L' if layers else ''}{'-MTP' if mtp else ''}-{mix}.gguf"
    path = cache_folder() / "benchmarks" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, shape, mix, layers, mtp=mtp)
    return path


MODELS: dict[str, Callable[[], Path]] = {
    "135M-Q8_0": partial(smollm, "135M", "q8_0"),
    "360M-Q8_0": partial(smollm, "360M", "q8_0"),
    "1.7B-Q8_0": partial(smollm, "1.7B", "q8_0"),
    "1.7B-Q4_K_M": partial(smollm_q4_k_m, "1.7B"),
    "synthetic-0.8B-Q8_0": partial(synthetic, "0.8B", "Q8_0"),
    **{
        f"synthetic-{shape}-8L-{mix}": partial(synthetic, shape, mix, 8)
        for shape in ("27B", "35B-A3B")
        for mix in ("Q4", "Q6", "IQ3")
    },
    "synthetic-Flash-Next-8L-Q4": partial(synthetic, "Flash-Next", "Q4", 8),
    "synthetic-0.8B-8L-Q8_0": partial(synthetic, "0.8B", "Q8_0", 8),
    "synthetic-0.8B-MTP-Q8_0": partial(synthetic, "0.8B", "Q8_0", mtp=True),
    "synthetic-27B-8L-Q8_0": partial(synthetic, "27B", "Q8_0", 8),
}


def model_path(name: str) -> Path:
    """Of a named model, which is fetched or made if need be, or of any file."""
    return make() if (make := MODELS.get(name)) else Path(name)

"""Encodes an image with jinfer and with a natively built llama.cpp in turns, and prints a Markdown table.

Both get the same projector file, pixels and threads, and the time includes resizing. llama.cpp gets the better of flash
attention on and off. It comes from the `bench` extra: run `scripts/setup bench`, then `python -m benchmarks.images`.
"""

import argparse
import ctypes
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import gguf
import numpy as np
import psutil
from PIL import Image

from benchmarks import synthetic
from benchmarks.machine import processor
from benchmarks.turns import spread
from jinfer.backends.registry import choose_backend
from jinfer.hub.checkpoint import HFConfig
from jinfer.hub.convert import stored_type
from jinfer.hub.converters.projector import describe_projector
from jinfer.hub.resolve import resolve, resolve_projector
from jinfer.hub.weights import Weight
from jinfer.hub.writer import write_gguf
from jinfer.options.model import cache_folder
from jinfer.weights.header import read_header
from tests.drawings import discs
from tests.encoding import encoded, encoder_for

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOWERS = {
    "0.8B": {"hidden_size": 768, "depth": 12, "num_heads": 12, "intermediate_size": 3072},
    "27B": {"hidden_size": 1152, "depth": 27, "num_heads": 16, "intermediate_size": 4304},
}
CASES = [f"SmolVLM:{type}:2048x512" for type in ("Q8_0", "F16")]
CASES += ["0.8B:F16:1280x736", *(f"27B:{type}:640x480" for type in ("Q8_0", "F16", "BF16"))]
_SILENCE = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)

Encode = Callable[[Image.Image], Iterator[np.ndarray]]  # gives the rows of each view


def describe_tower(shape: str) -> tuple[gguf.GGUFWriter, list[Weight]]:
    vision = TOWERS[shape] | {"patch_size": 16, "out_hidden_size": synthetic.SHAPES[shape]["hidden_size"]}
    writer = gguf.GGUFWriter(None, "clip")
    config = {"model_type": "qwen3_5", "vision_config": vision}
    return writer, list(describe_projector(writer, HFConfig(Path(shape, "config.json"), config)))


def synthetic_files(shape: str, type: str) -> tuple[Path, Path]:
    """Qwen's real shapes with random weights. Of the language model only the header is read."""
    (folder := cache_folder() / "benchmarks").mkdir(parents=True, exist_ok=True)
    model = folder / f"hollow-{shape}.gguf"
    projector = folder / f"mmproj-synthetic-{shape}-{type}.gguf"
    if not model.exists():
        synthetic.write_hollow(model, shape, "Q8_0", layers=4)
    if not projector.exists():
        writer, weights = describe_tower(shape)
        rng = np.random.default_rng(0)

        def values(weight: Weight, type: gguf.GGMLQuantizationType) -> Iterator[np.ndarray]:
            is_norm = len(weight.shape) == 1 and weight.name.endswith(".weight")
            noise = rng.standard_normal(weight.shape, np.float32) / np.sqrt(max(100, np.prod(weight.shape[1:])))
            yield gguf.quantize(np.float32(is_norm + noise), type)

        types = [stored_type(weight, gguf.GGMLQuantizationType[type]) for weight in weights]
        write_gguf(writer, projector, [(w, t, values(w, t)) for w, t in zip(weights, types, strict=True)], "Generating")
    return model, projector


def peer_encoder(model: Path, path: Path, threads: int, flash: bool) -> Encode:
    import llama_cpp
    from llama_cpp import mtmd_cpp as mtmd

    mtmd.mtmd_log_set(_SILENCE, None)
    language = llama_cpp.Llama(str(model), vocab_only=True, verbose=False)
    settings = mtmd.mtmd_context_params_default()
    settings.n_threads = threads
    settings.flash_attn_type = flash
    settings.warmup = False
    settings.use_gpu = False
    if not (context := mtmd.mtmd_init_from_file(bytes(path), language.model, settings)):
        raise RuntimeError(f"llama.cpp cannot load {path}")
    width = read_header(path).get("clip.vision.projection_dim", int)

    def encode(image: Image.Image, _keeps: object = language) -> Iterator[np.ndarray]:
        pixels = np.array(image)
        marker = mtmd.mtmd_default_marker()
        chunks = mtmd.mtmd_input_chunks_init()
        bitmap = mtmd.mtmd_bitmap_init(*image.size, pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        bitmaps = (ctypes.c_void_p * 1)(bitmap)
        if mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), bitmaps, 1):
            raise RuntimeError("mtmd_tokenize failed")
        for chunk in (mtmd.mtmd_input_chunks_get(chunks, i) for i in range(mtmd.mtmd_input_chunks_size(chunks))):
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
                if mtmd.mtmd_encode_chunk(context, chunk):
                    raise RuntimeError("mtmd_encode_chunk failed")
                shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), width
                yield np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).copy()

    return encode


def timed(work: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    rows = work()
    return time.perf_counter() - start, rows


def row(case: str, threads: int, rounds: int) -> str:
    name, type, size = case.split(":")
    if name == "SmolVLM":
        files = resolve(hf_repo=f"{SMOLVLM}:{type}"), resolve_projector(hf_repo=f"{SMOLVLM}:{type}")
    else:
        files = synthetic_files(name, type)
    image = discs(*map(int, size.split("x")))
    ours = functools.partial(encoded, encoder_for(*files, choose_backend(threads), max_tokens=None))
    peers = [peer_encoder(*files, threads, flash) for flash in (True, False)]
    for encode in ours, *peers:  # brings the weights into memory
        next(encode(image.resize((128, 64))))
    theirs = min(peers, key=lambda encode: timed(lambda: next(encode(image)))[0])
    seconds: dict[Encode, list[float]] = {ours: [], theirs: []}
    rows = {}
    for index in range(rounds):
        for encode in (ours, theirs) if index % 2 else (theirs, ours):
            taken, rows[encode] = timed(lambda encode=encode: np.concatenate(list(encode(image))))
            seconds[encode].append(taken)
    cells = [
        f"{name if name == 'SmolVLM' else f'synthetic {name}'} {type}",
        f"{size}, {len(rows[ours])} tokens",
        *(f"{median(seconds[encode]):.2f}" for encode in (ours, theirs)),
        spread([b / a for a, b in zip(seconds[ours], seconds[theirs], strict=True)]),
        f"{np.linalg.norm(rows[ours] - rows[theirs]) / np.linalg.norm(rows[theirs]):.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"such as {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{processor()}, {args.threads} threads, median of {args.rounds} rounds, seconds\n")
    print("| Projector | Image | jinfer | llama.cpp | Ratio | Distance of the rows |\n" + "|---" * 6 + "|")
    for case in args.cases:
        print(row(case, args.threads, args.rounds), flush=True)


if __name__ == "__main__":
    main()

"""Prints the tokens a second, in total, with which a natively built llama.cpp decodes several streams at once.

It times the low-level decode call, with no sampler and no server, and takes the better of flash attention on and off.
"""

import argparse
import random
import time

import llama_cpp


def rate(model: object, args: argparse.Namespace, flash: bool) -> float:
    settings = llama_cpp.llama_context_default_params()
    settings.n_seq_max, settings.n_ctx = args.streams, args.streams * (args.prompt + args.gen)
    settings.n_threads = settings.n_threads_batch = args.threads
    settings.flash_attn_type = int(flash)
    context = llama_cpp.llama_init_from_model(model, settings)
    batch = llama_cpp.llama_batch_init(args.streams * args.prompt, 0, 1)

    def decode(positions: range) -> None:
        rows = [(stream, position) for stream in range(args.streams) for position in positions]
        batch.n_tokens = len(rows)
        for row, (stream, position) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = random.randrange(256), position, len(positions) == 1
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        llama_cpp.llama_synchronize(context)

    decode(range(args.prompt - 1))
    decode(range(args.prompt - 1, args.prompt))  # brings the head into memory
    start = time.perf_counter()
    for position in range(args.prompt, args.prompt + args.gen):
        decode(range(position, position + 1))
    seconds = time.perf_counter() - start
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    return args.streams * args.gen / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("threads", "streams", "prompt", "gen"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    model = llama_cpp.llama_model_load_from_file(args.model.encode(), llama_cpp.llama_model_default_params())
    print(max(rate(model, args, flash) for flash in (True, False)))


if __name__ == "__main__":
    main()

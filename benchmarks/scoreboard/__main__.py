"""Runs jinfer and a natively built llama.cpp in turns, on the same files and threads, and prints a Markdown table."""

import argparse
from pathlib import Path

import psutil

from benchmarks.models import MODELS
from benchmarks.scoreboard import page
from benchmarks.scoreboard.rows import ROWS, Settings, one_file
from benchmarks.scoreboard.scores import Board


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/compare", description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"GGUF files, or any of {', '.join(ROWS)}")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--depth", type=int, default=32_000, help="tokens in the context, in the rows for depth")
    parser.add_argument("--peer", type=Path, help="a folder with your own llama-bench, for the rows of single files")
    parser.add_argument("--write", action="store_true", help="put each row's latest figures into docs/performance.md")
    args = parser.parse_args()
    for name in args.rows:
        if name not in ROWS | MODELS and not Path(name).is_file():
            parser.error(f"{name} is neither a file nor one of {', '.join(ROWS)}")
    if args.write and args.peer:
        parser.error("the page's peer is the one that the bench extra builds, so --write cannot go with --peer")

    settings = Settings(args.threads, args.rounds, args.depth, args.peer)
    board = Board(args.threads, args.rounds)
    print(board.conditions, page.HEAD, sep="\n\n", flush=True)
    for name in args.rows:
        scores = list(ROWS[name](settings) if name in ROWS else one_file(name, settings))
        print(*map(page.line, scores), sep="\n", flush=True)
        if name in ROWS and not args.peer:
            board.keep(name, scores)
    if args.write:
        page.write(board.conditions, board.latest(ROWS))


if __name__ == "__main__":
    main()

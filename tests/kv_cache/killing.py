"""Starts a server again and again. Each opens what was saved before, and then saves until it is killed.

They are forked, which spares the imports. So this process never uses Orbax, whose threads would not survive that.
"""

import itertools
import json
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import jax

from jinfer.kv_cache.disk.checkpoints import checkpointer
from tests.kv_cache.support import ROW_BYTES, Server, entries_in, talk


def serve(folder, turn, tell, is_last):
    server = Server(folder, size=20 * ROW_BYTES, snapshots=4)
    if turn == 0:
        server.ask(talk(2, 10))
        for name in ("kept", "replaced"):
            server.save_as(name, talk(2, 10))
    assert server.ask(talk(2, 11)) == 10
    tokens = server.restore("replaced")
    assert len(tokens) == 10 and server.ask([*tokens, 0]) == 10
    server.disk.directory.trim()
    for first in itertools.count(1000 * (1 + turn)):
        server.ask(talk(first, 10))
        os.write(tell, b".")
        if is_last:
            return
        server.save() if first % 2 == turn % 2 else server.save_as("replaced", talk(first, 10))


def main(folder, kills):
    rng, report = random.Random(0), {"starts": 0, "half_written": 0}
    checkpointer(), jax.devices()  # JAX warns of its threads, but nothing here gives them work
    for turn in range(kills + 1):
        hear, tell = os.pipe()
        if not (child := os.fork()):
            try:
                serve(folder, turn, tell, turn == kills)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        os.close(tell)
        assert os.read(hear, 1), "the start has failed"
        if turn == 0:  # the moments are spread over as long as a save takes here
            began = time.monotonic()
            assert os.read(hear, 1) and os.read(hear, 1)
            seconds = time.monotonic() - began
        if turn < kills:
            time.sleep(rng.uniform(0, seconds / 2))
            os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1]) == (turn < kills)
        os.close(hear)
        report["starts"] += 1
        report["half_written"] += any(name.startswith("unfinished") for name in entries_in(folder))
    print(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

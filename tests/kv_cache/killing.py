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
from tests.kv_cache.support import ROW_BYTES, Server, conversation, entries_in


def serve(folder, turn, writer, is_last):
    server = Server(folder, size=20 * ROW_BYTES, snapshots=4)
    if turn == 0:
        server.ask(conversation(2, 10))
        for name in ("kept", "replaced"):
            server.save_as(name, conversation(2, 10))
    assert server.ask(conversation(2, 11)) == 10
    tokens = server.restore("replaced")
    assert len(tokens) == 10 and server.ask([*tokens, 0]) == 10
    server.disk.directory.trim()
    for first in itertools.count(1000 * (1 + turn)):
        server.ask(conversation(first, 10))
        os.write(writer, b".")
        if is_last:
            return
        if first % 2 == turn % 2:
            server.save()
        else:
            server.save_as("replaced", conversation(first, 10))


def main(folder, kills):
    rng = random.Random(0)
    report = {"starts": 0, "half_written": 0}
    checkpointer()
    jax.devices()  # JAX warns of its threads, but nothing here gives them work
    for turn in range(kills + 1):
        reader, writer = os.pipe()
        child = os.fork()
        if not child:
            try:
                serve(folder, turn, writer, turn == kills)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        os.close(writer)
        assert os.read(reader, 1), "the start has failed"
        if turn == 0:  # the moments are spread over as long as a save takes here
            began = time.monotonic()
            assert os.read(reader, 1) and os.read(reader, 1)
            seconds = time.monotonic() - began
        if turn < kills:
            time.sleep(rng.uniform(0, seconds / 2))
            os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1]) == (turn < kills)
        os.close(reader)
        report["starts"] += 1
        report["half_written"] += any(name.startswith("unfinished") for name in entries_in(folder))
    print(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

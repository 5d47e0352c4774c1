"""Real `jinfer serve` processes on loopback, against one device in this process."""

import contextlib
import ipaddress
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

import jinfer
from tests.distributed.support import free_address
from tests.serving.http.support import ending, until

pytestmark = pytest.mark.slow

OPTIONS = {"ctx_size": 256, "parallel": 2, "ubatch_size": 64, "cache_type_k": "f32", "cache_type_v": "f32"}
SAMPLING = {"max_tokens": 10, "temperature": 0.7, "seed": 1}
PROMPTS = np.random.default_rng(0).integers(32, 127, (3, 170)).tolist()  # of which the KV cache holds only one
TOP = 20


@contextlib.contextmanager
def serving(models, *flags):
    """Gives a client, and the processes once they are ready."""
    command = [Path(sys.executable).with_name("jinfer"), "serve", "--port=0", "--grpc-port=0", "-t", 1, *flags]
    command += [f"--{name}={value}" for name, value in OPTIONS.items()]
    command += ["--coordinator", free_address(), "--host-count", len(models)]
    with contextlib.ExitStack() as stack:
        hosts = []
        for index, model in enumerate(models):
            words = map(str, [*command, "-m", model, "--host-index", index])
            hosts.append(stack.enter_context(subprocess.Popen(words, stderr=subprocess.PIPE, text=True)))
            stack.callback(hosts[-1].kill)
        url = re.search(r"http://[\d.:]+", "".join(map(until_ready, hosts)))[0]
        yield stack.enter_context(httpx.Client(base_url=url, timeout=120)), hosts


def until_ready(host):
    log = ""
    while "ready:" not in log:
        line = host.stderr.readline()
        assert line, log
        log += line
    return log


@pytest.fixture(scope="module")
def model(drafter_file):
    return drafter_file("hybrid-mtp")


@pytest.fixture(scope="module")
def expected(model):
    with jinfer.LLM(model, **OPTIONS, threads=1, spec_type="none") as llm:
        return [llm.generate(prompt, **SAMPLING, logprobs=TOP) for prompt in PROMPTS]


def check(client, expected, index):
    body = {"prompt": PROMPTS[index], **SAMPLING, "n_probs": TOP}
    reply = client.post("/completion", json=body).raise_for_status().json()
    for ours, theirs in zip(reply["completion_probabilities"], expected[index].logprobs, strict=True):
        assert ours["id"] == theirs.token_id
        np.testing.assert_allclose(
            [each["logprob"] for each in ours["top_logprobs"]], [value for _, value in theirs.top], rtol=0, atol=1e-4
        )
    return reply["timings"]


def check_all(client, expected):
    first = check(client, expected, 0)
    assert first["cache_n"] == 0 and 0 < first["draft_n_accepted"] < first["draft_n"]
    assert check(client, expected, 0)["cache_n"] >= 128
    with client.stream("POST", "/completion", json={"prompt": PROMPTS[1][:9], "stream": True}) as cancelled:
        next(cancelled.iter_lines())
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda index: check(client, expected, index), (1, 2)))
    assert check(client, expected, 0)["cache_n"] >= 128  # from host memory


def test_tensor_parallelism_and_a_death_in_a_collective(model, expected):
    with serving([model] * 2, "-sm", "tensor", "--spec-draft-n-max", 3) as (client, (first, follower)):
        check_all(client, expected)
        sockets = [each for host in (first, follower) for each in psutil.Process(host.pid).net_connections()]
        addresses = {ipaddress.ip_address(each.laddr.ip) for each in sockets}
        assert {str(getattr(address, "ipv4_mapped", None) or address) for address in addresses} == {"127.0.0.1"}

        follower.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            stuck = pool.submit(client.post, "/completion", json={"prompt": "x"})
            until(lambda: any(slot["is_processing"] for slot in client.get("/slots").json()))
            follower.kill()
        assert stuck.result().status_code == 503
        assert ending(first) == (1, "jinfer: error: host 1 (127.0.0.1) has died, or its connection has broken\n")


def test_pipeline_parallelism_and_a_clean_stop(model, expected, tmp_path):
    copy = tmp_path / "copy.gguf"
    copy.write_bytes(model.read_bytes())
    with serving([model, copy], "--spec-draft-n-max", 3) as (client, (first, follower)):
        check_all(client, expected)
        first.terminate()
        assert [ending(first), ending(follower)] == [(0, "stopped\n"), (0, "stopped, with host 0\n")]


def test_the_head_on_host_0_and_its_death_while_idle(model, expected):
    with serving([model] * 2, "--device", "1:CPU0,CPU0", "--spec-type", "none") as (client, (first, follower)):
        check(client, expected, 0)
        first.kill()
        assert ending(follower) == (1, "jinfer: error: host 0 (127.0.0.1) has died, or its connection has broken\n")


def test_a_follower_whose_file_changes_ends_the_server(model, tmp_path):
    copy = tmp_path / "copy.gguf"
    copy.write_bytes(model.read_bytes())
    with serving([model, copy], "--spec-type", "none") as (client, (first, follower)):
        copy.write_bytes(model.read_bytes()[::-1])
        assert client.post("/completion", json={"prompt": "x"}).status_code == 503
        status, log = ending(follower)
        assert status == 1 and f"{copy}: the file has changed" in log and ending(first)[0] == 1

import codecs
import fcntl
import json
import random
import runpy
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from jinfer.cli import batch, launch
from jinfer.errors import JinferError, RequestError
from tests.serving.http.support import until

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
HI = [{"role": "user", "content": "Hi\u2028there"}]
GOOD = [
    {
        "custom_id": "a",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"model": "m", "messages": HI} | GREEDY,
    },
    {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "one", "stream": True} | GREEDY},
    {"messages": HI} | GREEDY,
    {"prompt": "two"} | GREEDY,
    {"prompt": "two"} | GREEDY,
]
BAD = {
    b"{": "not valid JSON",
    b"[1]": "must be an object",
    b'{"prompt": "\xff"}': "utf-8",
    b'{"custom_id": "a", "prompt": "x"}': "an earlier line has the custom_id 'a'",
    b'{"custom_id": "c"}': "either messages or a prompt",
    b'{"url": "/v1/embeddings", "body": {}}': "url is '/v1/embeddings'",
    b'{"prompt": "x", "top_p": "high"}': "top_p must be",
    b'{"prompt": "%b"}' % (b"x" * 600): "exceeds the available context size",
}
LINES = [json.dumps(line, ensure_ascii=False).encode() for line in GOOD]
CLEAN = b"".join(line + b"\n" for line in [*LINES[:2], *BAD, *LINES[2:]])


@pytest.fixture
def job(llm, tmp_path, monkeypatch):
    """Runs the command on an engine that is already there, and gives the records."""
    monkeypatch.setattr(launch.Launcher, "start", lambda _: llm._input_processor)
    monkeypatch.setattr("jinfer.loading.find_header", lambda _: llm._input_processor.engine.plan.header)
    monkeypatch.setattr("jinfer.loading.find_projector", lambda *_: None)
    monkeypatch.setattr(llm._input_processor.engine, "close", lambda: None)

    def run(text, *flags, out="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(text)
        batch.run(["-m", "tiny", str(tmp_path / "in.jsonl"), str(tmp_path / out), *flags])
        return records(tmp_path / out)

    return run


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def outcomes(records):
    """All that does not vary between runs."""
    return sorted(
        json.dumps([r["id"], r["custom_id"], r["error"] or r["response"]["body"]["choices"]]) for r in records
    )


def test_each_line_gets_a_result_or_an_error(job, llm):
    results = job(CLEAN)
    bodies = {record["custom_id"]: record["response"]["body"] for record in results if not record["error"]}
    assert bodies.keys() == {"a", "b", "line-11", "line-12", "line-13"}
    for name in ("a", "line-11"):
        assert ChatCompletion.model_validate(bodies[name]).choices[0].message.content == llm.chat(HI, **GREEDY).text
    assert Completion.model_validate(bodies["b"]).choices[0].text == llm.generate("one", **GREEDY).text
    errors = sorted((record for record in results if record["error"]), key=lambda record: record["error"]["line"])
    for record, cause in zip(errors, BAD.values(), strict=True):
        assert cause in record["error"]["message"] and record["response"]["status_code"] == 400


def test_a_file_as_windows_saves_it_gives_the_same(job, tmp_path):
    untidy = codecs.BOM_UTF8 + b"\r\n" + CLEAN.replace(b"\n", b"\r\n \r\n").rstrip()
    clean = job(CLEAN)
    assert outcomes(job(untidy, out="other.jsonl")) == outcomes(clean)
    assert job(untidy) == clean


@pytest.mark.slow
def test_it_resumes_from_a_cut_at_any_byte(job, tmp_path):
    whole = job(CLEAN)
    written = (tmp_path / "out.jsonl").read_bytes()
    first = written.index(b"\n")
    for cut in [0, 1, first - 1, first, first + 1, len(written) - 1, *random.Random(0).sample(range(len(written)), 8)]:
        (tmp_path / "out.jsonl").write_bytes(written[:cut])
        resumed = job(CLEAN)
        kept = written[:cut].count(b"\n")
        assert outcomes(resumed) == outcomes(whole) and resumed[:kept] == whole[:kept]
    assert job(CLEAN + LINES[-1])[:-1] == resumed


@pytest.mark.parametrize("ending", [b"\n", b""])
def test_an_output_that_is_something_else_is_left_alone(job, tmp_path, ending):
    job(LINES[0].replace(b"Hi", b"Ho"))
    for content in ((tmp_path / "out.jsonl").read_bytes().rstrip(), b"my notes", b"[1]", LINES[0]):
        (tmp_path / "out.jsonl").write_bytes(content + ending)
        with pytest.raises(RequestError, match="line 1 is no result of this input"):
            job(CLEAN)
        assert (tmp_path / "out.jsonl").read_bytes() == content + ending


def test_the_input_and_a_running_jobs_output_are_safe(job, tmp_path):
    (tmp_path / "link").symlink_to("in.jsonl")
    for name in ("in.jsonl", "link"):
        with pytest.raises(RequestError, match="must not be the input"):
            job(CLEAN, out=name)
    assert (tmp_path / "in.jsonl").read_bytes() == CLEAN
    with (tmp_path / "out.jsonl").open("ab") as held, pytest.raises(RequestError, match="another job"):
        fcntl.flock(held, fcntl.LOCK_EX)
        job(CLEAN)


@pytest.mark.parametrize("first", [0, 1])
def test_shards_cover_the_file_once(job, first):
    shards = [job(CLEAN, "--shard", f"{index}/3", out=f"{index}.jsonl") for index in range(first, first + 3)]
    assert sorted(map(len, shards)) == [4, 4, 5]
    assert outcomes(record for shard in shards for record in shard) == outcomes(job(CLEAN))


def test_a_shard_holds_only_its_own_lines(job, tmp_path):
    job(b"")  # what the command imports is not counted
    path = tmp_path / "in.jsonl"
    path.write_bytes(b'{"prompt": "%b"}\n' % (b"x" * 20_000) * 200)
    tracemalloc.start()
    batch.run(["-m", "tiny", str(path), str(tmp_path / "out.jsonl"), "--shard", "0/1000"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2


@pytest.mark.slow
def test_lines_that_begin_alike_share_their_prefix(job):
    # The KV cache holds 512 tokens, so in the file's order each prefix would be evicted before it came again.
    prefixes = [letter * 96 for letter in "ABCDEFGH"]
    lines = [json.dumps({"prompt": prefix + tail} | GREEDY).encode() for tail in "12345678" for prefix in prefixes]
    results = job(b"\n".join(lines))
    groups = [(int(record["custom_id"].removeprefix("line-")) - 1) % 8 for record in results]
    assert all(abs(group - place // 8) <= 1 for place, group in enumerate(groups))
    assert sum(record["response"]["body"]["timings"]["cache_n"] >= 64 for record in results) >= 32


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--temp", "0.1"], "temperature was the default, and is 0.1"),
        (["--logit-bias", "5+1"], "logit_bias was the default"),
        (["-ctk", "q8_0"], "cache_type_k was the default, and is q8_0"),
    ],
)
def test_other_settings_are_refused_before_loading_unless_asked_for(job, monkeypatch, tmp_path, flags, cause):
    first = job(LINES[0])
    with monkeypatch.context() as patch, pytest.raises(RequestError, match=f"{cause}.* --mix-settings"):
        patch.setattr(launch.Launcher, "start", lambda _: pytest.fail("the model was loaded"))
        job(b"\n".join(LINES), *flags)
    assert records(tmp_path / "out.jsonl") == first
    assert len(job(b"\n".join(LINES), *flags, "--mix-settings")) == len(LINES)


def test_the_model_counts_by_its_content_and_speed_does_not_count(job, tmp_path):
    [first] = job(LINES[0])
    assert len(job(b"\n".join(LINES[:2]), "-m", "moved", "-np", "1", "-t", "2")) == 2
    first["settings"]["model"] = "another"
    (tmp_path / "out.jsonl").write_text(json.dumps(first))
    with pytest.raises(RequestError, match="model was another"):
        job(b"\n".join(LINES))


def test_results_of_the_first_release_resume_under_any_settings(job, tmp_path):
    released = Path(__file__).parents[2] / "expected" / "released-1"
    (tmp_path / "out.jsonl").write_bytes((released / "batch_results.jsonl").read_bytes())
    resumed = job(b'{"prompt": "one", "max_tokens": 2}\n' + LINES[3], "-ctk", "q8_0")
    assert resumed[:1] == records(released / "batch_results.jsonl") and len(resumed) == 2


def test_a_failed_engine_records_nothing(job, llm, monkeypatch, tmp_path):
    monkeypatch.setattr(llm._input_processor.engine._input_queue, "stopped", "the engine failed: gone")
    with pytest.raises(JinferError, match="gone"):
        job(b"\n".join(LINES))
    assert records(tmp_path / "out.jsonl") == []


@pytest.mark.slow
def test_killed_at_random_moments(tiny_file, llm, tmp_path):
    source = tmp_path / "in.jsonl"
    out = tmp_path / "out.jsonl"
    rng = random.Random(0)
    prompts = [f"prompt {number}" for number in range(200)]
    source.write_text("".join(json.dumps({"custom_id": prompt, "prompt": prompt}) + "\n" for prompt in prompts))
    command = [Path(sys.executable).with_name("jinfer"), "batch", "-m", tiny_file("qwen3", "q8_0"), source, out]
    command += ["-t", "1", "--temp", "0", "-n", "8", "--ignore-eos"]
    out.touch()
    for number in (signal.SIGKILL, signal.SIGTERM):
        size = out.stat().st_size + rng.randrange(1, 20_000)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            until(lambda size=size: out.stat().st_size >= size or process.poll() is not None)
            process.send_signal(number)
            assert "Traceback" not in process.communicate()[1] and process.returncode in (-number, 128 + number)
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "already answers" in done.stderr and done.stderr.endswith("200 lines answered, 0 of them with an error\n")
    texts = sorted((record["custom_id"], record["response"]["body"]["choices"][0]["text"]) for record in records(out))
    replies = llm.generate(prompts, **GREEDY | {"max_tokens": 8})
    assert texts == sorted(zip(prompts, (reply.text for reply in replies), strict=True))


@pytest.mark.slow
def test_the_example_script_gives_the_same_and_resumes(job, tiny_file, tmp_path):
    def said(records):
        good = (record for record in records if not record["error"])
        choices = {record["custom_id"]: record["response"]["body"]["choices"][0] for record in good}
        return len(records), {id: choice.get("message") or choice["text"] for id, choice in choices.items()}

    expected = said(job(codecs.BOM_UTF8 + CLEAN.replace(b"\xff", b'" "').replace(b"\n", b"\r\n\r\n")))
    main = runpy.run_path(Path(__file__).parents[3] / "scripts/batch_generate.py")["main"]
    for _ in range(2):
        out = tmp_path / "script.jsonl"
        main(tiny_file("qwen3", "q8_0"), tmp_path / "in.jsonl", out)
        assert said(records(out)) == expected
        out.write_bytes(out.read_bytes()[:700])
    with pytest.raises(SystemExit, match="it is the input"):
        main("", tmp_path / "in.jsonl", tmp_path / "in.jsonl")

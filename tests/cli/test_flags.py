import math
import subprocess
import sys

import pytest

from jinfer.cli import bench, chat
from jinfer.cli.flags import Parser
from jinfer.errors import RequestError


def keywords(*arguments):
    return Parser("chat", "", chat.GROUPS).keywords(arguments)


def test_llama_servers_spellings():
    flags = "-hf a/b:Q4 -c 99 --top_k=3 --temp 0 -n -1 -ctk BF16 --ignore-eos --no-cache-prompt"
    flags += " -l 5+2 -l 6-inf --stop a --stop -b -p -x=1"
    assert keywords(*flags.split()) == {
        "hf_repo": "a/b:Q4",
        "ctx_size": 99,
        "top_k": 3,
        "temperature": 0,
        "max_tokens": -1,
        "cache_type_k": "bf16",
        "ignore_eos": True,
        "cache_prompt": False,
        "logit_bias": [(5, 2), (6, -math.inf)],
        "stop": ["a", "-b"],
        "prompt": "-x=1",
    }


@pytest.mark.parametrize("text", ["", "--", "-h", "a=b", " ", "two\nlines", "%s"])
def test_a_value_stays_text(text):
    assert keywords("-p", text) == {"prompt": text}


def test_flags_win_over_variables(monkeypatch):
    for name, value in {"MODEL": "a.gguf", "MIN_P": "0.5", "TOP_K": "7", "OFFLINE": "on"}.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    assert keywords("--min-p", "0", "-hf", "a/b") == {"hf_repo": "a/b", "min_p": 0, "top_k": 7, "offline": True}
    monkeypatch.setenv("LLAMA_ARG_TOP_K", "lots")
    with pytest.raises(RequestError, match="LLAMA_ARG_TOP_K must be a whole number"):
        keywords()


def test_a_command_passes_over_the_variables_of_another_but_not_unknown_ones(monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_PORT", "1")
    assert keywords() == {}
    monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "/a")
    with pytest.raises(RequestError, match="LLAMA_ARG_API_PREFIX"):
        keywords()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-ncols 99", "unknown flag '-ncols'"),
        ("--top-kk 1", "did you mean --top-k"),
        ("--top-p 2", "--top-p must be a number from 0 to 1, not '2'"),
        ("-l 5", "ID\\+BIAS"),
        ("-c", "-c needs a value"),
        ("model.gguf", "unrecognized arguments: model.gguf"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(RequestError, match=message):
        keywords(*arguments.split())


@pytest.mark.parametrize("command", ["", "chat", "serve", "batch", "convert", "plan", "bench", "perplexity", "doctor"])
def test_help_does_not_wait_for_jax(program, command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", program, *command.split(), "--help"], capture_output=True
    )
    assert done.returncode == 0 and b"usage: jinfer" in done.stdout
    assert b"jinfer.cli" in done.stderr and b" jax" not in done.stderr


@pytest.mark.parametrize(("flags", "types"), [("", "none"), ("-md d.gguf", None), ("--spec-default", None)])
def test_bench_has_no_drafts_unless_asked(monkeypatch, flags, types):
    def refuse(**options):
        raise LookupError(options.get("spec_type"))

    monkeypatch.setattr("jinfer.LLM", refuse)
    with pytest.raises(LookupError, match=str(types)):
        bench.run(["-m", "a.gguf", *flags.split()])

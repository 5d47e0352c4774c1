import codecs
import json
import os
import signal
import subprocess

import pytest

from jinfer.cli import plan
from tests import tiny

pytestmark = pytest.mark.slow

GREEDY = "--temp", 0, "-n", 12, "--ignore-eos"


def reply(llm, *texts):
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return llm.chat(messages, temperature=0, max_tokens=12, ignore_eos=True).text


def test_one_reply_from_a_windows_file(jinfer_command, tiny_file, llm, tmp_path):
    (tmp_path / "prompt.txt").write_bytes(codecs.BOM_UTF8 + b"one\r\ntwo\r\n")
    status, out, err = jinfer_command(
        "chat", "-m", tiny_file("qwen3", "q8_0"), "-sys", "S", "-f", tmp_path / "prompt.txt", *GREEDY
    )
    assert (status, out) == (0, reply(llm, "S", "one\ntwo") + "\n")
    assert "kernels" in err and "reply: 12 tokens" in err


def test_a_conversation_keeps_its_turns(jinfer_command, tiny_file, llm):
    status, out, _ = jinfer_command(
        "chat", "-m", tiny_file("qwen3", "q8_0"), "-sys", "S", *GREEDY, input=b"one\r\n\r\ntwo"
    )
    first = reply(llm, "S", "one")
    assert (status, out) == (0, f"{first}\n{reply(llm, 'S', 'one', first, 'two')}\n")


def test_closed_streams_and_an_ascii_terminal(program, tiny_file):
    script = 'PYTHONIOENCODING=ascii "$0" chat -m "$1" -p hi -n 3 -l 255+99 <&- 2>&-'
    assert subprocess.check_output(["bash", "-c", script, program, tiny_file("llama")]) == b"???\n"


def test_convert_then_bench(jinfer_command, tmp_path):
    assert (
        jinfer_command("convert", tiny.write_checkpoint(tmp_path, "llama"), tmp_path / "m.gguf", "--type", "q4_0")[0]
        == 0
    )
    status, out, _ = jinfer_command("bench", "-m", tmp_path / "m.gguf", "-p", 40, "-n", 5, "-d", 500, "-r", 2, "--json")
    assert status == 0 and {name: len(rates) for name, rates in json.loads(out).items()} == {"prefill": 2, "decode": 2}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("talk", 2, "unknown command 'talk'"),
        ("chat -p hi", 1, "name one model"),
        ("chat -m no\x1bne.gguf -p hi", 1, "no\\x1bne.gguf: no such file"),
        ("chat -hf nobody/nothing --offline -p hi", 1, "is not cached"),
        ("chat -m MODEL -c 8 -p hello", 2, "exceeds the available context size (8 tokens"),
        (f"chat -m MODEL -f {os.devnull}", 2, "the prompt is empty"),
        ("perplexity -m MODEL -f MODEL", 2, "not UTF-8 text"),
        (f"perplexity -m MODEL -f {os.devnull}", 2, "0 tokens do not fill one chunk of 512"),
    ],
)
def test_a_failure_is_one_line(jinfer_command, tiny_file, arguments, status, message):
    actual, out, err = jinfer_command(*(tiny_file("llama") if word == "MODEL" else word for word in arguments.split()))
    *before, last = err.splitlines()
    assert (actual, out) == (status, "") and all("kernels" in line or line.startswith("drafters: ") for line in before)
    assert last.startswith("jinfer: error: ") and message in last


@pytest.mark.parametrize(("number", "message"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "ended by SIGTERM")])
def test_a_signal_ends_a_reply_in_one_line(program, tiny_file, number, message):
    command = [program, "chat", "-m", tiny_file("llama"), "-c", "1000000", "--ignore-eos", "-p", "hi"]
    command += ["--override-kv", "llama.context_length=int:1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(number)
        _, err = process.communicate(timeout=60)
    assert process.returncode == 128 + number and err.decode().splitlines()[2:] == [f"jinfer: {message}"]


def test_chat_counts_drafts_and_plan_counts_the_drafter(jinfer_command, tiny_file, llm, capsys):
    model = tiny_file("qwen3", "q8_0")
    flags = "-m", model, "-md", model, "--spec-type", "draft-simple", "--spec-draft-n-max", 10, "-c", 512, "-t", 1
    status, out, err = jinfer_command("chat", *flags, "-sys", "S", "-p", "one", *GREEDY)
    assert (status, out) == (0, reply(llm, "S", "one") + "\n") and "10 of 10 drafted tokens accepted" in err
    for given in flags, (*flags, "--spec-draft-n-max", 0):
        plan.run([*map(str, given), "--json"])
    drafting, plain = (sum(json.loads(line)["bytes"].values()) for line in capsys.readouterr().out.splitlines())
    assert drafting > plain + model.stat().st_size / 2

"""The library as a user calls it."""

import codecs

import jax.numpy as jnp
import numpy as np
import pytest

import jinfer
from tests.edit import edited

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
END = 272


def spelling(text):
    """Options that make a model write the bytes of `text`, which must all differ."""
    biases = {byte: 10_000 - 100 * index for index, byte in enumerate(text)}
    return {"logit_bias": biases, "presence_penalty": 1e5, "temperature": 0, "max_tokens": len(text)}


def test_chat_is_the_template_then_generation(llm):
    reply = llm.chat(HELLO, **GREEDY)
    prompt = llm.tokenize("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    assert reply.token_ids == llm.generate(prompt, **GREEDY).token_ids
    assert reply.text == llm.detokenize(reply.token_ids, special=False) and reply.finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(prompt) + 12)
    assert reply.timings.prompt_per_second > 0 and reply.timings.predicted_per_second > 0


def test_prompts_in_every_form(llm):
    ids = llm.tokenize("Once")
    expected = llm.generate("Once", **GREEDY).token_ids
    for prompt in (ids, tuple(ids), np.array(ids), jnp.array(ids), list(jnp.array(ids))):
        assert llm.generate(prompt, **GREEDY).token_ids == expected
    for prompts in (["Once", ids], np.array([ids, ids])):
        assert [reply.token_ids for reply in llm.generate(prompts, **GREEDY)] == [expected, expected]


@pytest.mark.parametrize(
    ("written", "stop", "text", "reason"),
    [
        ("日🙂".encode(), [], "日🙂", "length"),
        (b"a\xffb\xe6\x97", [], "a\ufffdb\ufffd", "length"),
        (b"abcdef", "cd", "ab", "stop"),
        (b"abcdef", ["efg", "xy"], "abcdef", "length"),
    ],
)
def test_the_stream_equals_the_whole_reply(llm, written, stop, text, reason):
    reply = llm.generate([1], stop=stop, **spelling(written))
    deltas = list(llm.stream([1], stop=stop, **spelling(written)))
    assert (reply.text, reply.finish_reason) == (text, reason)
    assert "".join(delta.text for delta in deltas) == text == deltas[-1].reply.text
    assert [delta.finish_reason for delta in deltas] == [None] * (len(reply.token_ids) - 1) + [reason]


def test_an_end_token_ends_the_reply_unless_ignored(llm):
    reply = llm.generate("a", logit_bias={END: 100})
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("", [END], "stop")
    assert END not in llm.generate("a", logit_bias={END: 100}, ignore_eos=True, max_tokens=5).token_ids


def test_seeds(llm):
    def tokens(**options):
        return llm.generate("a", max_tokens=30, temperature=3, ignore_eos=True, **options).token_ids

    assert tokens(seed=2**64 - 1) == tokens(seed=2**64 - 1) != tokens(seed=2**32 - 1)
    assert tokens() != tokens()


@pytest.mark.parametrize(
    "option",
    [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 0}, {"temperature": 1e-30}],
    ids=str,
)
def test_each_filter_at_its_extreme_is_greedy(llm, option):
    options = {"max_tokens": 12, "ignore_eos": True, "temperature": 5, "seed": 0}
    assert llm.generate("a", **options | option).token_ids == llm.generate("a", **GREEDY).token_ids
    assert llm.generate("a", **options).token_ids != llm.generate("a", **GREEDY).token_ids


def test_defaults_come_from_the_call_then_the_constructor_then_the_file(tiny_file, tmp_path, llm):
    path = edited(tiny_file("qwen3", "q8_0"), tmp_path / "m.gguf", {"general.sampling.top_k": 1})
    with jinfer.LLM(path, max_tokens=12, temperature=5, ignore_eos=True) as other:
        assert other.generate("a").token_ids == llm.generate("a", **GREEDY).token_ids
        assert other.generate("a", top_k=0, seed=0).token_ids != llm.generate("a", **GREEDY).token_ids
        assert other.generate("a", max_tokens=0).token_ids == []


def test_the_context_is_a_limit_and_never_a_silent_cut(tiny_file):
    with jinfer.LLM(tiny_file("llama"), ctx_size=40) as llm:
        reply = llm.generate([1] * 30, max_tokens=32000, ignore_eos=True)
        assert (reply.usage.total_tokens, reply.finish_reason) == (40, "length")
        assert len(llm.logits([1] * 40)) == 40
        for count in (40, 41):
            with pytest.raises(
                jinfer.RequestError, match=rf"\({count} tokens\) exceeds the available context size \(40"
            ):
                llm.stream([1] * count)


def test_a_template_file_and_thinking(tiny_file, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_bytes(codecs.BOM_UTF8 + b"{{ messages[0].content }}\r\n{{ opening }}")
    with jinfer.LLM(tiny_file("llama"), chat_template_file=template) as llm:
        for opening, expected in (("<think>", ("XY", "Z")), ("", ("", "XY</think>Z"))):
            options = spelling(b"XY</think>Z") | {"repeat_last_n": -1, "presence_penalty": 0, "frequency_penalty": 1e5}
            prompt = llm.tokenize(f"1\n{opening}")
            options["logit_bias"] = {
                byte: bias + 1e5 * prompt.count(byte) for byte, bias in options["logit_bias"].items()
            }
            reply = llm.chat([{"role": "user", "content": "1"}], chat_template_kwargs={"opening": opening}, **options)
            assert (reply.reasoning, reply.text) == expected and reply.usage.prompt_tokens == len(prompt)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(""), "the prompt is empty"),
        (lambda llm: llm.generate([]), "the prompt is empty"),
        (lambda llm: llm.generate(None), "token ids, not None"),
        (lambda llm: llm.generate(b"abc"), "token ids"),
        (lambda llm: llm.generate([1.5]), "token ids"),
        (lambda llm: llm.generate([1, 288]), "token id 288 is outside"),
        (lambda llm: llm.logits([-1]), "token id -1 is outside"),
        (lambda llm: llm.generate("a", logit_bias={999: 1}), "token id 999 is outside"),
        (lambda llm: llm.generate("a", logit_bias={1: float("nan")}), "logit_bias must be"),
        (lambda llm: llm.generate("a", logit_bias=dict.fromkeys(range(288), False)), "bans every token"),
        (lambda llm: llm.generate("a", temperature=float("nan")), "temperature must be a number"),
        (lambda llm: llm.generate("a", top_k="many"), "top_k must be a whole number"),
        (lambda llm: llm.generate("a", stop=[1]), "stop must be"),
        (lambda llm: llm.generate("a", temprature=1), "did you mean 'temperature'"),
        (lambda llm: llm.generate("a", temp=1, temperature=2), "are the same option"),
        (lambda llm: llm.chat("Hello"), "messages"),
        (lambda llm: llm.chat(HELLO, chat_template_kwargs=[1]), "chat_template_kwargs"),
        (lambda llm: llm.chat(HELLO, chat_template_kwargs={"messages": []}), "chat_template_kwargs"),
        (lambda llm: jinfer.LLM("owner/name", ctx_size=-5), "ctx_size must be"),
    ],
)
def test_bad_input_is_named_and_harms_nothing(llm, call, message):
    with pytest.raises(jinfer.RequestError, match=message):
        call(llm)
    assert len(llm.generate("a", **GREEDY).token_ids) == 12

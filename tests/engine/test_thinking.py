"""A model that tries to end its reply while it is thinking."""

import pytest

from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.streaming import deltas
from jinfer.options.chat import ChatOptions
from jinfer.options.sampling import Sampling
from jinfer.text.chat import Chat
from tests import tiny
from tests.engine.support import assert_all_came_back
from tests.text.replies import HI, TEMPLATES, TOOLS

# It writes a few letters and then the end token, wherever it is.
HASTY = {"logit_bias": [(tiny.IM_END, 100), *((letter, 100) for letter in b"abcd")], "temperature": 50, "top_k": 5}


@pytest.fixture(scope="module")
def input_processors(engine_for, tmp_path_factory):
    """A plain engine, one whose steps overlap, and one that drafts too."""
    path = tmp_path_factory.mktemp("template") / "tagged.jinja"
    path.write_text(TEMPLATES["qwen_xml"])
    sizes = {"ctx_size": 256, "ubatch_size": 24, "parallel": 2}
    engines = [engine_for("qwen35", lag, **sizes) for lag in (0, 1)]
    engines.append(engine_for("qwen35", 1, spec_type="ngram-simple", spec_ngram_size_n=1, **sizes))
    return [InputProcessor(engine, ChatOptions(chat_template_file=str(path)), Sampling()) for engine in engines]


def replies(input_processor, chat, **options):
    samplings = [Sampling().take(HASTY | options | {"seed": seed}) for seed in range(6)]
    builders = input_processor.choices(chat, samplings)
    list(deltas(input_processor.engine, builders))
    return [builder.reply for builder in builders]


@pytest.mark.slow
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_the_thinking_is_closed_and_the_answer_follows(input_processors, job, tools):
    first, *others = [replies(each, Chat(HI, tools), max_tokens=200, logprobs=1) for each in input_processors]
    for reply in first:
        written = input_processors[0].tokenizer.decode(reply.token_ids, special=True)
        assert written == f"{reply.reasoning}\n</think>\n\n{reply.text}<|im_end|>"
        assert reply.text and reply.finish_reason == "stop"
        assert [each.token_id for each in reply.logprobs] == reply.token_ids
    assert any(reply.reasoning for reply in first)
    for other in others:
        assert [reply.token_ids for reply in other] == [reply.token_ids for reply in first]
    for input_processor in input_processors:
        assert_all_came_back(input_processor.engine, job)


@pytest.mark.slow
def test_a_reply_with_no_room_for_the_answer_is_cut_and_one_that_does_not_think_may_be_empty(input_processors):
    ending = {"logit_bias": [(tiny.IM_END, 1000)], "temperature": 0, "max_tokens": 1}
    assert {reply.finish_reason for reply in replies(input_processors[1], Chat(HI), **ending)} == {"length"}
    assert {reply.finish_reason for reply in replies(input_processors[1], Chat(HI, reasoning=False), **ending)} == {
        "stop"
    }

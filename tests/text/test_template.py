import copy
from datetime import datetime

import pytest

from jinfer.errors import ModelError, RequestError
from jinfer.text.templates.template import ChatTemplate
from jinfer.text.tokenizer import Tokenizer
from tests.text.vocabularies import byte_level, header_of

QWEN25 = "Qwen-Qwen2.5-7B-Instruct"
QWEN3 = "Qwen-Qwen3-0.6B"
QWEN35 = "Qwen3.5-4B"
LLAMA = "meta-llama-Llama-3.1-8B-Instruct"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def published(shared_data):
    return lambda name: ChatTemplate((shared_data / "templates" / f"{name}.jinja").read_text(), bos_token="<s>")


def render(source, messages=HI, **variables):
    return ChatTemplate(source).render(messages, **variables)


def calling(arguments):
    call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
    return [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "Found"}]


@pytest.mark.parametrize(
    ("name", "variables", "ending"),
    [
        (QWEN25, {}, "assistant.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        (QWEN3, {"add_generation_prompt": False}, "<|im_start|>user\nHi<|im_end|>\n"),
        (QWEN35, {}, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n"),
        (QWEN35, {"enable_thinking": False}, "<|im_start|>assistant\n<think>\n\n</think>\n\n"),
        (LLAMA, {}, "user<|end_header_id|>\n\nHi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"),
    ],
)
def test_published_templates_end_the_prompt(published, name, variables, ending):
    assert published(name).render(HI, **variables).endswith(ending)


@pytest.mark.parametrize("name", [QWEN25, QWEN3, QWEN35, LLAMA])
def test_all_text_of_an_untidy_history_reaches_the_prompt(published, name):
    messages = [
        {"role": "system", "content": "Alpha"},
        {"role": "developer", "content": [{"type": "text", "text": "Beta"}, {"type": "text", "text": "Gamma"}]},
        *calling('{"cut short'),
        {"role": "assistant", "content": "Delta", "tool_calls": [], "reasoning_content": None},
        {"role": "system", "content": "Epsilon"},
        {"role": "user", "content": "Zeta"},
    ]
    before = copy.deepcopy(messages)
    prompt = published(name).render(messages, tools=[{"type": "function", "function": {"name": "<é>"}}])
    system = "Alpha\n\nBetaGamma" if name == QWEN35 else "Alpha\n\nBeta\nGamma"  # Qwen3.5's template joins parts itself
    for text in [system, "Epsilon", "Hi", "cut short", "Found", "Delta", "Zeta", '"name": "<é>"']:
        assert text in prompt
    assert "None" not in prompt
    assert messages == before


def test_arguments_reach_the_template_as_a_mapping(published):
    prompt = published(QWEN35).render(calling('{"z":true,"a":["é",1]}'))
    assert '<parameter=z>\nTrue\n</parameter>\n<parameter=a>\n["é", 1]\n</parameter>' in prompt
    assert prompt == published(QWEN35).render(calling({"z": True, "a": ["é", 1]}))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'z': '<é>', 'a': [1, none]} | tojson }}", '{"z": "<é>", "a": [1, null]}'),
        ("{{ [1] | tojson(indent=1) }}{{ [1, 2] | tojson(separators=(',', ':')) }}", "[\n 1\n][1,2]"),
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        (
            "{% for i in [0, 1, 2] %}{% if not i %}{% continue %}{% endif %}{{ i }}{% break %}{% endfor %}",
            "1",
        ),
        ("{% for c in 'abc'[::-1] if c != 'b' %}{{ loop.previtem }}{{ c ~ loop.length }}{% endfor %}", "c2ca2"),
        ("{% for i in missing %}a{% else %}b{% endfor %}{{ missing }}{{ tools is none }}", "bTrue"),
        ("{% macro f(a, b=2) %}{{ a * b + 2 ** 3 }}{% endmacro %}{{ f(3) }}{{ '-' * 2 }}", "14--"),
        ("{% set n = namespace(v=0) %}{% for i in [1, 2] %}{% set n.v = n.v + i %}{% endfor %}{{ n.v }}", "3"),
        ("{% set a | trim %} b {% endset %}{% filter upper %}{{ a }}{% endfilter %}", "B"),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "Hi"),
    ],
)
def test_the_dialect(source, expected):
    assert render(source) == expected


def test_strftime_now():
    assert datetime.now().year <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


def test_the_given_source_wins_over_the_files_and_that_over_chatml():
    bare = header_of(byte_level())
    header = header_of(byte_level(), {"tokenizer.chat_template": "{{ bos_token }}file{{ eos_token }}"})
    tokenizer = Tokenizer(bare)
    assert ChatTemplate.of(header, tokenizer, "given").render(HI) == "given"
    assert ChatTemplate.of(header, tokenizer).render(HI) == "<s>file</s>"
    assert ChatTemplate.of(bare, tokenizer).render(HI) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_high_effort_becomes_xhigh_only_where_it_is_refused():
    picky = "{{ reasoning_effort if reasoning_effort in ['low', 'xhigh'] else raise_exception('Bad effort') }}"
    assert render(picky, reasoning_effort="high") == "xhigh"
    assert render("{{ reasoning_effort }}", reasoning_effort="high") == "high"
    with pytest.raises(RequestError, match="Bad effort"):
        render(picky, reasoning_effort="huge")


def test_a_role_that_the_template_names_is_allowed():
    assert render("{{ messages[0].role == 'ipython' }}", [{"role": "ipython", "content": ""}]) == "True"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hi", "must be a list, not str"),
        ([], "is empty"),
        ([*HI, "Hi"], r"messages\[1\] must be a mapping"),
        ([{"content": "Hi"}], "needs a role"),
        ([{"role": "usr", "content": "Hi"}], "unknown role 'usr'"),
        ([{"role": "user", "text": "Hi"}], "has no content"),
        ([{"role": "user", "content": 5}], "content must be a string, null or a list"),
        ([{"role": "user", "content": ["Hi"]}], r"content\[0\] must be a text part"),
        ([{"role": "user", "content": [{"type": "text"}]}], r"content\[0\] must be a text part"),
        ([{"role": "assistant", "tool_calls": "find"}], "tool_calls must be a list"),
    ],
)
def test_bad_messages_are_refused(messages, cause):
    with pytest.raises(RequestError, match=cause):
        render("", messages)


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ("a\n{% if %}", ModelError, "broken at line 2"),
        ("{{ 1 | no_such }}", ModelError, "no_such"),
        ("{{ " + "(" * 2000 + " }}", ModelError, "does not compile"),
        ("{{ messages.__class__.__name__ }}", ModelError, "sandbox forbids"),
        ("{{ messages.append(1) }}", ModelError, "sandbox forbids"),
        ("{{ raise_exception('Not\nthis') }}", RequestError, "refuses this conversation: Not this"),
        ("{{ messages[5].role }}", RequestError, "fails on this conversation"),
        ("{{ 'a' + 1 }}", RequestError, "fails on this conversation"),
        ("{% include 'other' %}", RequestError, "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", RequestError, "recursion"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_template_fails_in_one_line_and_only_when_used(source, error, cause):
    template = ChatTemplate(source)
    with pytest.raises(error, match=rf"^the chat template .*{cause}.*\Z"):
        template.render(HI)


def doubling(expression):
    return "{% set n = namespace(v='aa') %}{% for i in range(26) %}{% set n.v = " + expression + " %}{% endfor %}"


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("{% set a = 'a' * 10 ** 8 %}", "characters"),
        ("{% for i in range(100) %}{{ 'a' * 10 ** 6 }}{% endfor %}", "characters"),
        (
            "{% macro f() %}{% for i in range(100) %}{{ 'a' * 10 ** 6 }}{% endfor %}{% endmacro %}{{ f()[0] }}",
            "characters",
        ),
        (doubling("n.v + n.v"), "characters"),
        (doubling("n.v ~ n.v"), "characters"),
        (doubling("[n.v, n.v] | join"), "characters"),
        (doubling("''.join([n.v, n.v])"), "characters"),
        ("{{ 9 ** 99999 }}", "bits"),
        ("{% for i in range(200) %}{% for j in range(99999) %}{% break %}{% endfor %}{% endfor %}", "steps"),
    ],
)
def test_a_runaway_template_meets_a_limit(source, limit):
    with pytest.raises(RequestError, match=rf"[\d,]+ {limit}$"):
        render(source)


def test_each_rendering_has_its_own_steps():
    template = ChatTemplate(
        "{% for i in range(100) %}{% for j in range(99999) %}{% break %}{% endfor %}{% endfor %}done"
    )
    assert template.render(HI) == template.render(HI) == "done"

"""Nothing that changes a reply is accepted and ignored."""

import pytest

from jinfer.cli import serve
from jinfer.cli.flags import Parser
from jinfer.options.sampling import Sampling
from tests import tiny
from tests.serving.http.support import HI, PATHS, ROUTES, asking

pytestmark = pytest.mark.slow

PARSER = Parser("serve", "", serve.GROUPS)
# Only letters are sampled, so that texts differ whenever tokens do. Nothing is cut off, so that any cut shows.
LETTERS = [[token, 30] for token in b"abcdef"]
BASE = {"seed": 1, "max_tokens": 12, "temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0, "logit_bias": LETTERS}
DRY = {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_base": 1, "logit_bias": LETTERS[:2], "max_tokens": 24}
XTC = {"xtc_probability": 1, "xtc_threshold": 0.01}

# For each option: a value at an extreme, and the other settings that it needs to matter.
EXTREMES = {
    "max_tokens": (1, {}),
    "logit_bias": ([[120, 1000]], {}),
    "ignore_eos": (True, {"logit_bias": [*LETTERS, [tiny.IM_END, 99]]}),
    "repeat_last_n": (0, {"presence_penalty": 100}),
    "repeat_penalty": (1000, {}),
    "presence_penalty": (100, {}),
    "frequency_penalty": (-100, {}),
    "dry_multiplier": (1000, DRY | {"dry_multiplier": 0}),
    "dry_base": (100, DRY),
    "dry_allowed_length": (1000, DRY | {"dry_multiplier": 1000}),
    "dry_penalty_last_n": (0, DRY | {"dry_multiplier": 1000}),
    "dry_sequence_breakers": (["a", "b"], DRY | {"dry_multiplier": 1000}),
    "top_n_sigma": (0.0001, {}),
    "top_k": (1, {}),
    "typical_p": (0.0001, {}),
    "top_p": (0, {}),
    "min_p": (1, {}),
    "min_keep": (6, {"min_p": 1}),
    "xtc_probability": (1, XTC | {"xtc_probability": 0}),
    "xtc_threshold": (1, XTC),
    "temperature": (0, {}),
    "dynatemp_range": (1000, {}),
    "dynatemp_exponent": (1000, {"dynatemp_range": 2}),
    "samplers": (["temperature"], {"top_k": 1}),
    "seed": (2**64 - 1, {}),
    "stop": (list("bcdef"), {}),
}
REFUSED = {"mirostat": 2, "adaptive_target": 0.5}
TESTED_WITH_THE_ROUTES = {"logprobs", "cache_prompt", "cache_salt"}


def flags_of(settings):
    spelled = {option.name: option.flags[-1] for option in Sampling.options()}
    for name, value in settings.items():
        for each in value if isinstance(value, list) else [value]:
            yield f"{spelled[name]}={f'{each[0]}{each[1]:+}' if name == 'logit_bias' else each}"


def test_every_option_is_covered():
    assert {option.name for option in Sampling.options()} == {*EXTREMES, "mirostat", *TESTED_WITH_THE_ROUTES}


@pytest.mark.parametrize("name", EXTREMES)
def test_an_extreme_has_its_effect_by_request_and_by_flag_on_each_route(server, llm, name):
    value, others = EXTREMES[name]
    settings = BASE | others | {name: value}
    expected = llm.chat(HI, **settings).text
    assert expected != llm.chat(HI, **BASE | others).text
    assert [server.ask(route, **settings).text for route in ROUTES] == [expected] * len(ROUTES)
    server.load(sampling=Sampling().take(PARSER.keywords(list(flags_of(settings)))))
    assert [server.ask(route, True).text for route in ROUTES] == [expected] * len(ROUTES)


@pytest.mark.parametrize("path", PATHS)
def test_a_sampler_that_jinfer_lacks_is_refused(server, path):
    for name, value in REFUSED.items():
        response = server.post(path, **asking(path), **{name: value})
        assert response.status_code == 400 and name in response.text


def test_a_message_has_a_default_length(server):
    engine = server.script("")
    server.post("/v1/messages", messages=HI)
    server.load(engine, Sampling(max_tokens=9))
    server.post("/v1/messages", messages=HI)
    assert [request.sampling.max_tokens for request in engine.requests] == [4096, 9]


def test_a_request_wins_over_a_flag_even_with_zero_and_null_does_not(server):
    engine = server.script("")
    server.load(engine, Sampling(min_p=0.5, top_k=7, max_tokens=9, stop=("x",)))
    server.post("/v1/chat/completions", messages=HI, min_p=0, top_k=None, max_completion_tokens=3.0, stop=[], unknown=1)
    sampling = engine.requests[0].sampling
    assert (sampling.min_p, sampling.top_k, sampling.max_tokens, sampling.stop) == (0, 7, 3, ())

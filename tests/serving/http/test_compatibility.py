"""A setting that is off asks for nothing, and one in another server's spelling is obeyed or refused."""

import json

import pytest

from jinfer.options.sampling import Sampling
from tests.serving.http.support import HI, PATHS, ROUTES, asking

# Settings that SillyTavern sends while their samplers are off.
OFF = {
    "samplers": ["penalties", "dry", "top_k", "typ_p", "tfs_z", "typical_p", "top_p", "adaptive_p", "temperature"],
    **{"adaptive_target": -0.01, "adaptive_decay": 0.9, "mirostat": 0, "mirostat_mode": 0, "mirostat_tau": 5},
    **{"top_a": 0, "tfs": 1, "tfs_z": 1, "skew": 0, "min_tokens": 0, "smoothing_factor": 0, "smoothing_curve": 1},
    **{"guidance_scale": 1, "grammar": "", "grammar_string": "", "banned_strings": [], "custom_token_bans": ""},
    **{"add_bos_token": True, "skip_special_tokens": True, "ban_eos_token": False, "truncation_length": 8192},
    **{"dry_multiplier": 0, "dry_allowed_length": 0, "lora": [{"id": 0, "scale": 0.0}]},
}


def sampling_of(server, path, **fields):
    engine = server.script("")
    response = server.post(path, **asking(path), **fields)
    assert response.status_code == 200, response.text
    return engine.requests[-1].sampling


@pytest.mark.parametrize("path", PATHS)
def test_settings_that_are_off_ask_for_nothing(server, path):
    order = ("penalties", "dry", "top_k", "typ_p", "top_p", "temperature")
    assert sampling_of(server, path, max_tokens=5, **OFF) == Sampling(max_tokens=5, samplers=order)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"top_p": 1.5, "min_p": -1, "typical_p": 2}, {"top_p": 1, "min_p": 0, "typical_p": 1}),
        ({"temperature": -1, "top_k": -5, "mirostat": -1}, {"temperature": 0, "top_k": -1, "mirostat": 0}),
        ({"xtc_probability": 2, "xtc_threshold": -1}, {"xtc_probability": 1, "xtc_threshold": 0}),
        ({"dry_base": 0, "dry_sequence_breakers": '["a"]'}, {"dry_base": 1.75, "breakers": ("a",)}),
        ({"samplers": "kmt"}, {"samplers": ("top_k", "min_p", "temperature")}),
        ({"samplers": ["TopK", "temp"]}, {"samplers": ("top_k", "temperature")}),
        ({"repetition_penalty": 1.5, "max_new_tokens": 3}, {"repeat_penalty": 1.5, "max_tokens": 3}),
        ({"repetition_penalty": 1.5, "repeat_penalty": 2}, {"repeat_penalty": 2}),
        ({"stopping_strings": ["a"], "sampler_seed": 7}, {"stop": ("a",), "seed": 7}),
    ],
)
def test_values_are_clamped_and_names_translated(server, path, fields, expected):
    sampling = sampling_of(server, path, **fields)
    assert {name: getattr(sampling, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"guided_json": {"const": 42}}, "42"),
        ({"guided_json": json.dumps({"const": 42})}, "42"),
        ({"structured_outputs": {"json": {"const": 42}}}, "42"),
        ({"guided_grammar": 'root ::= "yes"'}, "yes"),
        ({"guided_choice": ['a"\\é\n']}, 'a"\\é\n'),
        ({"structured_outputs": {"choice": ["no"]}}, "no"),
    ],
)
def test_vllms_constraints_are_obeyed(server, fields, expected):
    texts = [server.ask(route, max_tokens=40, temperature=0, **fields).text.strip(" ") for route in ROUTES]
    assert texts == [expected] * len(ROUTES)


@pytest.mark.parametrize("path", PATHS)
def test_what_jinfer_lacks_is_refused_by_name(server, path):
    lacking = {"guided_regex": "a+", "min_tokens": 5, "stop_token_ids": [1], "tfs_z": 0.9, "guided_json": "{"}
    for name, value in lacking.items():
        response = server.post(path, **asking(path), **{name: value})
        assert response.status_code == 400 and name in response.text
    both = server.post(path, **asking(path), guided_json={"const": 1}, json_schema={"const": 2})
    assert both.status_code == 400 and "guided_json cannot be given together" in both.text


@pytest.mark.parametrize("fields", [{"enable_thinking": False}, {"think": False}, {"thinking": {"type": "disabled"}}])
def test_other_servers_switches_turn_thinking_off(server, thinking, fields):
    server.script("", **thinking)
    assert server.post("/apply-template", messages=HI, **fields).json()["prompt"].endswith("</think>\n\n")

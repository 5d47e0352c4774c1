"""Work that is done in pieces, to let other threads run, gives what the standard library gives in one call."""

import json
from urllib.parse import unquote

import pytest

from jinfer.text import large_json
from jinfer.text.messages.parts import text_of
from jinfer.text.strings import well_formed
from jinfer.text.tokenizer.escaping import ESCAPE, Escaper

VALUE = {"a": [1, -2.5e30, None, True, [], {}, ""], "é\ud83d": {"b": 'c\n"😀'}, "": [[{"a": 10**30}]]}
PADDING = " " * (1 << 20)


@pytest.mark.parametrize("options", [{}, {"ensure_ascii": False, "indent": 2, "sort_keys": True}])
def test_json_is_written_and_read_as_by_the_library(options):
    value = [VALUE] * 300
    text = json.dumps(value, **options)
    assert large_json.dumps(value, **options) == text
    assert large_json.loads(text + PADDING) == value


@pytest.mark.parametrize("text", ["", "[1,]", '{"a" 1}', '"\n"', "01", "[] []", "[tru]"])
def test_large_json_that_is_broken_is_refused(text):
    with pytest.raises(json.JSONDecodeError):
        large_json.loads(text + PADDING)


def test_lists_objects_and_keys_are_limited(monkeypatch):
    monkeypatch.setattr(large_json, "MAX_NODES", 4)
    assert large_json.loads('[{"a": [1, 2]}]' + PADDING) == [{"a": [1, 2]}]
    with pytest.raises(ValueError, match="than the limit of 4"):
        large_json.loads('[{"a": [], "b": 2}]' + PADDING)


def test_no_pair_of_surrogates_is_cut():
    assert well_formed("a\ud83d\ude00\ud83db" * 150_000 + "\ud83d") == "a😀\ufffdb" * 150_000 + "\ufffd"


def test_no_escape_of_a_url_is_cut():
    for shift in range(7):
        data = "a" * shift + "%C3%A9%" * 20_000
        assert text_of({"type": "input_file", "file_data": f"data:,{data}"}, "") == unquote(data) + "\n"


@pytest.mark.parametrize("count", [65_535, 65_536, 65_537, 140_000])
def test_every_special_token_is_escaped(count):
    assert Escaper(["<s>"])("a" + "<s> b" * count) == "a" + f"<{ESCAPE}s> b" * count

import pytest

from tests.serving.http.support import CHATS, ROUTES, Said


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("script", "fields", "said"),
    [
        ("日本語 🙂\u2028é".encode(), {}, Said("日本語 🙂\u2028é")),
        (b"a\xffb", {}, Said("a\ufffdb")),
        ("a🙂".encode(), {"max_tokens": 3}, Said("a\ufffd", cut=True)),
        ("in the hello there", {"stop": ["he hel"]}, Said("in t")),
        ("in the he", {"stop": ["he hel", ""]}, Said("in the he")),
        ("data: x\n\nevent: y\r\n", {}, Said("data: x\n\nevent: y\r\n")),
        ("", {}, Said("")),
    ],
)
def test_the_stream_equals_the_whole_reply(server, route, script, fields, said):
    server.script(script)
    assert server.ask(route, False, **fields) == server.ask(route, True, **fields) == said


@pytest.mark.parametrize("route", CHATS)
def test_a_stop_string_in_the_thinking_does_not_end_the_reply(server, thinking, route):
    server.script("Question: why?</think>So.Question: more", **thinking)
    for stream in False, True:
        assert server.ask(route, stream, stop=["Question:"]) == Said("So.", "Question: why?")

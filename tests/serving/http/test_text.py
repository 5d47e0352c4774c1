import pytest

from tests.serving.http.support import ROUTES, Said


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

"""Response formats with keywords that cannot be enforced."""

import json

import pytest

from tests.serving.http.support import CHATS, HI, PATHS, asking

NUMBERS = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
LOOK_AHEAD = {"n": {"const": 7}, "s": {"type": "string", "pattern": "(?=a)"}}


@pytest.mark.parametrize("route", CHATS)
@pytest.mark.parametrize(
    ("extra", "cause"), [({"propertyNames": {"type": "string"}}, "propertyNames"), ({"properties": LOOK_AHEAD}, "look")]
)
def test_a_format_that_is_not_strict_is_loosened(server, caplog, route, extra, cause):
    said = server.ask(route, schema=NUMBERS | extra, max_tokens=120, seed=0)
    assert "".join(said.text.split()).startswith('{"n":7')
    [line] = [message for message in caplog.messages if "enforced only in part" in message]
    assert cause in line


@pytest.mark.parametrize("path", PATHS)
def test_a_lone_surrogate_in_a_format_is_replaced(server, path):
    schema = {"const": "\ud83d", "description": "cut \ud83d"}
    body = asking(path) | {"json_schema": schema, "max_tokens": 40}
    assert server.http.post(path, content=json.dumps(body)).status_code == 200


def test_a_strict_format_and_an_invalid_schema_are_refused(server):
    def chat(**format):
        response_format = {"type": "json_schema", "json_schema": format}
        return server.post("/v1/chat/completions", messages=HI, response_format=response_format)

    schema = NUMBERS | {"propertyNames": {"type": "string"}}
    text = {"format": {"type": "json_schema", "schema": schema, "strict": True}}
    for response in chat(schema=schema, strict=True), server.post("/v1/responses", input="a", text=text):
        assert response.status_code == 400 and "propertyNames" in response.text
    assert "Invalid type: text" in chat(schema={"type": "text"}).text

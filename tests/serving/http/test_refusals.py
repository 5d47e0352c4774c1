import json
import socket

import anthropic
import openai
import pytest

from jinfer.errors import JinferError
from jinfer.serving.http.app import make_app
from jinfer.serving.limits import MAX_BODY_BYTES
from jinfer.serving.protocols.fields import MAX_NESTING
from tests.serving.http.support import HI, PATHS, ROUTES, asking, events, running, tool


def user(part):
    return [{"role": "user", "content": [part]}]


CHAT = "/v1/chat/completions"
BODIES = {
    CHAT: {"messages": HI, "tools": [tool("f", a={"type": "string"})], "tool_choice": "auto", "logprobs": False,
           "response_format": {"type": "text"}, "stream_options": {"include_usage": True}, "logit_bias": [[1, 1]]},
    "/v1/completions": {"prompt": ["a", [1]], "stop": ["x"], "n": 1, "logprobs": False, "seed": 1},
    "/v1/responses": {"input": [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}],
                      "tools": [{"type": "function", "name": "f", "parameters": {}}], "reasoning": {"effort": "low"}},
    "/v1/messages": {"messages": user({"type": "tool_result", "tool_use_id": "1", "content": "a"}),
                     "system": "a", "max_tokens": 5, "thinking": {"type": "enabled", "budget_tokens": 1},
                     "tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "tool", "name": "f"}},
    "/completion": {"prompt": [1, "a"], "json_schema": {"type": "object"}, "samplers": ["top_k"], "top_k": 1},
    "/tokenize": {"content": ["a", 1], "with_pieces": True},
    "/detokenize": {"tokens": [1]},
}  # fmt: skip


def spoiled(value):
    """Copies of `value` with one part replaced by a value of each wrong kind."""
    yield from (None, True, -7, 1.5, 10**30, "\ud800", [], [[]], {}, {"a": 1})
    if isinstance(value, dict):
        yield from (value | {key: each} for key in value for each in spoiled(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:i], each, *value[i + 1 :]] for i in range(len(value)) for each in spoiled(value[i]))


@pytest.mark.slow
@pytest.mark.parametrize("path", BODIES)
def test_no_wrong_value_is_a_server_error(server, path):
    server.script("a")
    assert server.post(path, **BODIES[path]).status_code == 200
    statuses = {
        text: server.http.post(path, content=text).status_code for text in map(json.dumps, spoiled(BODIES[path]))
    }
    assert {text: status for text, status in statuses.items() if status not in (200, 400)} == {}


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"temperature": "hot"}, "temperature must be a number"),
        (CHAT, {"temperature": True}, "temperature must be a number"),
        (CHAT, {"stream": "yes"}, "stream must be true or false"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": "false"}}, "enable_thinking"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type is 'xml'"),
        (CHAT, {"response_format": {"json_schema": {"schema": {}}}}, "response_format.type is missing"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions is not supported"),
        (CHAT, {"lora": [{"id": 0}]}, "lora is not supported"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"n": 129.0}, "1 to 128 replies"),
        (CHAT, {"logit_bias": {"288": 1}}, "outside the vocabulary"),
        ("/v1/completions", {"echo": True}, "echo is not supported"),
        ("/completion", {"post_sampling_probs": True}, "post_sampling_probs"),
        ("/completion", {"prompt": ""}, "the prompt is empty"),
        ("/completion", {"grammar": "root ::= missing"}, "missing"),
        ("/v1/responses", {"n": 2}, "n is not supported"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "nothing is stored"),
        ("/v1/responses", {"tool_choice": {"type": "web_search"}}, "tool_choice.type is 'web_search'"),
        ("/v1/responses", {"tools": [{"type": "function", "name": "f", "parameters": {"not": {}}, "strict": True}]},
         "strict tool 'f'"),
        ("/v1/messages", {"tools": [{"name": "f", "input_schema": {"not": {}}, "strict": True}]}, "strict tool 'f'"),
        ("/v1/messages", {"messages": user({"type": "image"})}, "content[0].source.type is missing"),
    ],
)  # fmt: skip
def test_a_refusal_names_its_cause(server, path, fields, cause):
    response = server.post(path, **asking(path) | {"stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (400, 400, "invalid_request_error")
    assert cause in error["message"]


def test_a_request_cannot_name_a_file_or_a_url(server, tmp_path):
    path = tmp_path / "private.json"
    path.write_text('{"const": "private"}')
    assert "private" not in server.post("/apply-template", messages=HI, chat_template_file=str(path)).text
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (path.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"):
            assert server.post("/completion", prompt="a", json_schema={"$ref": target}).status_code == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_limits_on_the_body(server):
    def post(content):
        response = server.http.post("/tokenize", content=content)
        return response.status_code, response.json().get("error", {}).get("message", "")

    def nested(depth):
        return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert post(nested(MAX_NESTING)) == post(b"\xef\xbb\xbf{}\r\n") == post(b"{}".ljust(MAX_BODY_BYTES)) == (200, "")
    assert (
        post(nested(MAX_NESTING + 1)) == post(nested(100_000)) == (400, "the JSON is nested more than 200 levels deep")
    )
    assert post(b"{}".ljust(MAX_BODY_BYTES + 1))[0] == post(iter([b" " * (1 << 20)] * 17))[0] == 413
    assert all(post(text)[1].startswith("not valid JSON") for text in (b"", b"{", b"\xff", b'{"a": NaN}'))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_prompt_that_fills_the_context_is_refused_with_true_counts(server, path, stream):
    server.script("a")
    frame = server.post(f"{CHAT}/input_tokens", messages=[{"role": "user", "content": ""}]).json()["input_tokens"]
    for count in (8191, 8192, 9000):
        body = asking(path, "x" * (count if "prompt" in asking(path) else count - frame))
        response = server.post(path, **body, stream=stream, max_tokens=32000)
        assert response.status_code == (200 if count < 8192 else 400)
        if count >= 8192:
            error = response.json()["error"]
            assert (error["n_prompt_tokens"], error["n_ctx"]) == (count, 8192)
            assert "exceeds the available context size" in error["message"]
            assert error["type"] == "exceed_context_size_error" or "prompt is too long" in error["message"]


@pytest.mark.slow
def test_a_reply_that_fills_the_context_says_so(server):
    reply = server.post("/completion", prompt=[7] * 8189, n_predict=32000, ignore_eos=True).json()
    assert (reply["tokens_predicted"], reply["stop_type"], reply["truncated"]) == (3, "limit", True)


@pytest.mark.parametrize("route", ROUTES[:-1])
@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_midway_reaches_the_client(server, route, stream):
    server.script("some", failure=JinferError("the device is gone"))
    with pytest.raises((openai.APIError, anthropic.APIError), match="the device is gone"):
        server.ask(route, stream)
    assert events(server.post("/completion", prompt="a", stream=True))[-1]["error"]["code"] == 500


def test_keys_loading_and_origins(engine):
    with running(engine, api_key="one,twö", cors_origins="http://page.test", slots=False) as server:
        paths = {
            path.replace("{", "").replace("}", ""): list(methods)
            for path, methods in make_app(server.service).openapi()["paths"].items()
        }
        assert len(paths) > 20
        for path, (method, *_) in (paths | {"/absent": ["get"], "/health/": ["get"]}).items():
            for headers in ({}, {"authorization": "Bearer on"}, {"x-api-key": "one,twö".encode()}):
                response = server.http.request(method, path, headers=headers)
                assert response.status_code == (503 if path in ("/health", "/v1/health") else 401), path
        with pytest.raises(openai.AuthenticationError):
            server.openai.models.list()
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            server.anthropic.messages.count_tokens(model="m", messages=HI)
        assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")

        loading = {"error": {"code": 503, "message": "Loading model", "type": "unavailable_error"}}
        key = {"authorization": "bearer one"}
        assert server.http.get("/health").json() == server.http.post(CHAT, headers=key).json() == loading
        server.load()
        assert server.http.get("/health").json() == {"status": "ok"}
        assert server.http.get("/props", headers={"authorization": "Bearer no", "x-api-key": "twö".encode()}).is_success
        statuses = {"/slots": 501, "/metrics": 501, "/absent": 404, CHAT: 405}
        assert {path: server.http.get(path, headers=key).json()["error"]["code"] for path in statuses} == statuses

        for origin, allowed in (("http://page.test", "http://page.test"), ("http://other.test", None)):
            asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
            preflight = server.http.options(CHAT, headers={"origin": origin} | asking)
            refused = server.http.post(CHAT, headers={"origin": origin})
            assert (
                preflight.is_success == bool(allowed) and refused.headers.get("access-control-allow-origin") == allowed
            )

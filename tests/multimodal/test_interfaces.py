"""One conversation with images, through every way in, to one engine."""

import io
import json
import re
import socket
import sys
import types

import pytest

import jinfer
from jinfer.cli import batch, chat, launch
from jinfer.frontend.input_processor import InputProcessor
from jinfer.options.chat import ChatOptions
from jinfer.options.sampling import Sampling
from jinfer.serving.limits import MAX_BODY_BYTES
from tests import tiny_vision
from tests.multimodal.images import claiming, data_url, in_base64, noise, said, saved
from tests.serving.grpc.support import free_port
from tests.serving.http.support import running

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
IMAGES = noise(96, 64), noise(96, 64, seed=1)
FILES = [saved(image) for image in IMAGES]
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
ROUTES = "chat", "responses", "messages"


def conversation(first, second):
    result = said("Seen:", second, role="tool") | {"tool_call_id": "1"}
    return [said("This", first, "or that?"), {"role": "assistant", "tool_calls": [CALL]}, result]


def messages_for(route, *urls):
    """`conversation`, with images that are data: URLs or others."""
    if route == "chat":
        text = "text"
        images = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    elif route == "responses":
        text = "input_text"
        images = [{"type": "input_image", "image_url": url} for url in urls]
    else:
        inline = [{"type": "base64", "media_type": "image/jpeg", "data": url.partition(",")[2]} for url in urls]
        sources = [own if own["data"] else {"type": "url", "url": url} for url, own in zip(urls, inline, strict=True)]
        text = "text"
        images = [{"type": "image", "source": source} for source in sources]
    this, that, seen = ({"type": text, "text": words} for words in ("This", "or that?", "Seen:"))
    result = [seen, images[1]]
    later = {
        "chat": [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "1", "content": result}],
        "responses": [
            {"type": "function_call", "call_id": "1"} | CALL["function"],
            {"type": "function_call_output", "call_id": "1", "output": result},
        ],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]},
        ],
    }
    return [{"role": "user", "content": [this, images[0], that]}, *later[route]]


@pytest.fixture(scope="module")
def seeing(vision_files):
    model, projector = vision_files(tiny_vision.IDEFICS)
    with jinfer.LLM(model, mmproj=projector, threads=1, ctx_size=512, ubatch_size=16, spec_type="none") as llm:
        yield llm


@pytest.fixture(scope="module")
def server(seeing):
    port = free_port()
    with running(seeing._engine, grpc_port=port) as server, jinfer.Client(f"127.0.0.1:{port}") as grpc:
        server.load()
        server.grpc = grpc
        yield server


@pytest.fixture(scope="module")
def expected(seeing):
    reply = seeing.chat(conversation(*FILES), logprobs=0, **GREEDY)
    assert reply.logprobs != seeing.chat(conversation(*FILES[::-1]), logprobs=0, **GREEDY).logprobs
    return reply


@pytest.fixture
def asked(seeing, expected, monkeypatch):
    """What the engine is asked from now on, and what the library asks of it for the conversation."""
    requests = []
    submit = seeing._engine.submit
    monkeypatch.setattr(seeing._engine, "submit", lambda r, to: requests.append((r.prompt, r.images)) or submit(r, to))
    seeing.chat(conversation(*FILES), **GREEDY)
    return types.SimpleNamespace(wanted=requests.pop(), requests=requests)


def last_prompt(server, asked):
    return server.engine.model.tokenizer.decode(asked.requests[-1][0])


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / "one.png", tmp_path / "the other.png"]
    for path, data in zip(paths, FILES, strict=True):
        path.write_bytes(data)
    return paths


def test_a_raw_prompt(server, expected, asked):
    marker = server.http.get("/props").json()["media_marker"]
    text = server.post("/apply-template", messages=messages_for("chat", *map(data_url, FILES))).json()["prompt"]
    prompt = {"prompt_string": text.replace("<image>", marker), "multimodal_data": list(map(in_base64, FILES))}
    assert server.post("/completion", prompt=prompt, **GREEDY).json()["content"] == expected.text
    assert asked.requests == [asked.wanted]
    assert "multimodal" in server.http.get("/models").json()["models"][0]["capabilities"]


@pytest.mark.parametrize("route", ROUTES)
def test_the_real_clients(server, route, expected, asked):
    messages = messages_for(route, *map(data_url, FILES))
    texts = [server.ask(route, stream, messages=messages, **GREEDY).text for stream in (False, True)]
    assert texts == [expected.text] * 2 and asked.requests == [asked.wanted] * 2
    count = {
        "chat": lambda: server.post("/v1/chat/completions/input_tokens", messages=messages).json()["input_tokens"],
        "responses": lambda: server.openai.responses.input_tokens.count(model="m", input=messages).input_tokens,
        "messages": lambda: server.anthropic.messages.count_tokens(model="m", messages=messages).input_tokens,
    }
    assert count[route]() == expected.usage.prompt_tokens


def test_the_library_and_grpc_take_paths_bytes_and_pil_images(seeing, server, expected, asked, paths):
    given = [conversation(*each) for each in (paths, FILES, IMAGES)]
    given += [messages_for("chat", *texts) for texts in (map(str, paths), map(data_url, FILES))]
    for way in (seeing, server.grpc):
        assert [way.chat(messages, **GREEDY).text for messages in given] == [expected.text] * 5
    assert asked.requests == [asked.wanted] * 10


def test_batch_lines(seeing, asked, paths, tmp_path, monkeypatch):
    monkeypatch.setattr(launch.Launcher, "start", lambda self: self.input_processor_for(seeing._engine))
    monkeypatch.setattr(seeing._engine, "close", lambda: None)
    lines = [{"messages": messages_for("chat", *urls)} | GREEDY for urls in (map(data_url, FILES), map(str, paths))]
    lines.append({"url": "/v1/responses", "body": {"input": messages_for("responses", *map(data_url, FILES))} | GREEDY})
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    batch.run(["-m", "tiny", str(tmp_path / "in"), str(tmp_path / "out")])
    errors = {
        each["custom_id"]: each["error"] for each in map(json.loads, (tmp_path / "out").read_bytes().splitlines())
    }
    assert "no path is opened" in errors.pop("line-2")["message"] and errors == {"line-1": None, "line-3": None}
    assert asked.requests == [asked.wanted] * 2


def test_the_chat_command(seeing, asked, paths, monkeypatch, capsys):
    with pytest.raises(jinfer.RequestError, match=r"absent\.png: No such file"):  # before the model is looked for
        chat.run(["-m", "absent.gguf", "--image", str(paths[0].with_name("absent.png"))])
    monkeypatch.setattr(jinfer, "LLM", lambda **_: types.SimpleNamespace(stream=lambda m: seeing.stream(m, **GREEDY)))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"One\n/image '{paths[1]}' \nTwo\n".encode())))
    chat.run(["--image", str(paths[0]), "--image", str(paths[1])])
    messages = [said(*FILES, "One")]
    first = seeing.chat(messages, **GREEDY)
    second = seeing.chat([*messages, first.message, said(FILES[1], "Two")], **GREEDY)
    assert capsys.readouterr().out == f"{first.text}\n{second.text}\n" and asked.requests[:2] == asked.requests[2:]


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_image_is_a_note_and_nothing_is_fetched(server, route, paths, asked):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url, cause in [
            (f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", "fetches none"),
            (paths[0].as_uri(), "fetches none"),
            (str(paths[0]), "no path is opened"),
            (data_url(FILES[0][:-500]), "damaged"),
            (data_url(claiming(9000, 9000)), "limit of 80,000,000 pixels"),
        ]:
            server.ask(route, True, messages=messages_for(route, data_url(FILES[0]), url), max_tokens=1)
            assert re.search(f"Left out an image: image 2: .*{cause}", last_prompt(server, asked))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_bad_image_is_a_note_over_grpc_and_an_error_in_the_library(seeing, server, asked):
    messages = conversation(FILES[0], FILES[1][:-500])
    server.grpc.chat(messages, max_tokens=1)
    assert "Left out an image: image 2: the image is damaged" in last_prompt(server, asked)
    with pytest.raises(jinfer.RequestError, match="image 2: the image is damaged"):
        seeing.chat(messages)


def test_images_do_not_count_against_the_limit_on_text(server, expected):
    large = FILES[0].ljust(MAX_BODY_BYTES + 1)
    for route in ROUTES:
        assert server.ask(route, messages=messages_for(route, *map(data_url, [large, FILES[1]])), **GREEDY).cut
    assert server.grpc.chat(conversation(large, FILES[1]), **GREEDY).text == expected.text
    assert server.post("/v1/chat/completions", messages=[said(in_base64(large))]).status_code == 413


def test_the_server_says_whether_it_sees(server, llm, monkeypatch, caplog):
    def reported():
        (model,) = server.http.get("/v1/models").json()["data"]
        assert model["architecture"]["input_modalities"] == list(server.grpc.model_info().input_modalities)
        return model["architecture"]["input_modalities"], server.http.get("/props").json()["modalities"]["vision"]

    assert reported() == (["text", "image"], True)
    monkeypatch.setattr(server.service, "_input_processor", InputProcessor(llm._engine, ChatOptions(), Sampling()))
    assert reported() == (["text"], False)
    for route in ROUTES:
        caplog.clear()
        server.ask(route, messages=messages_for(route, *map(data_url, FILES)), max_tokens=1)
        assert caplog.text.count("no projector is loaded") == 2

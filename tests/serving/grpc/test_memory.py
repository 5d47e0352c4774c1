"""What a large call may cost, and what it leaves behind."""

import gc
import tracemalloc

import pytest

from jinfer.serving.grpc import inference_pb2 as pb
from jinfer.serving.limits import MAX_BODY_BYTES
from tests.serving.grpc.support import refused
from tests.serving.http.support import until


def asking(method, text):
    if method.startswith("Chat"):
        return pb.ChatRequest(messages=[pb.Message(role="user", content=text)])
    return pb.GenerateRequest(text=text)


@pytest.mark.parametrize("method", ["Generate", "GenerateStream", "Chat", "ChatStream"])
def test_a_refused_prompt_is_freed_without_the_collector(server, method):
    size = 500_000
    request = asking(method, "x" * size)

    def call():
        with refused("OUT_OF_RANGE"):
            next(getattr(server.stub, method)(request))

    call()
    gc.disable()
    tracemalloc.start()
    try:
        call()
        until(lambda: tracemalloc.get_traced_memory()[0] < size // 2)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_text_that_looks_like_an_image_counts_as_text(server):
    with refused("RESOURCE_EXHAUSTED", "larger than"):
        server.stub.Chat(asking("Chat", "data:image/png;base64," + "x" * MAX_BODY_BYTES))


def test_too_many_messages_are_refused(server):
    with refused("INVALID_ARGUMENT", "65,537 messages, parts, calls and tools"):
        server.stub.Chat(pb.ChatRequest(messages=[pb.Message(parts=[{"text": ""}] * 65_536)]))


def test_a_long_text_is_tokenized_whole(server):
    text = "abc" * 30_000
    response = server.stub.Tokenize(pb.TokenizeRequest(text=text, with_pieces=True))
    assert list(response.token_ids) == server.engine.model.tokenizer.encode(text)
    assert b"".join(response.pieces) == text.encode()

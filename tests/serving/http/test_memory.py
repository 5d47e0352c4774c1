"""What a large request may cost, and what it leaves behind."""

import gc
import json
import tracemalloc

import pytest

from jinfer.serving.limits import MAX_BODY_BYTES, is_too_large
from tests.serving.http.support import HI, PATHS, asking, until


@pytest.mark.parametrize("path", PATHS)
def test_a_refused_prompt_is_freed_without_the_collector(server, path):
    body = json.dumps(asking(path, "x" * 500_000)).encode()
    server.http.post(path, content=body)
    gc.disable()
    tracemalloc.start()
    try:
        assert server.http.post(path, content=body).status_code == 400
        until(lambda: tracemalloc.get_traced_memory()[0] < len(body) // 2)
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize(
    ("start", "filler", "is_text"),
    [
        ("", "word ", True),
        ("", "xxxxx", True),
        ("data:image/png;base64,", "word ", True),
        ("data:image/png;base64,", "ab+/" * 19 + "\\n", False),
        ("\\/9j\\/", "abc\\/", False),
        ("JVBER", "abcd", False),
    ],
)
def test_only_base64_of_a_file_escapes_the_limit_on_text(start, filler, is_text):
    value = start + filler * (MAX_BODY_BYTES // len(filler) + 100)
    assert is_too_large(f'{{"data": "{value}"}}'.encode()) == is_text


def test_images_are_counted_wherever_they_lie():
    image = '{"data": "JVBER%s"},' % ("abc\\/" * 300_000)
    for shift in (-1500, -300, -20, -5, 0, 5):
        text = " " * (MAX_BODY_BYTES // 2 + shift)
        rest = " " * (MAX_BODY_BYTES - len(text) - 2 * len('{"data": ""},'))
        body = (text + image + rest + image).encode()
        assert not is_too_large(body) and is_too_large(body + b" ")


def test_text_that_passes_for_an_image_is_never_tokenized(server, thinking):
    server.load(**thinking)
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"data": "iVBORw0KGg" + "x" * MAX_BODY_BYTES}}
    response = server.post("/v1/messages", messages=[*HI, {"role": "assistant", "content": [call]}, *HI])
    assert response.status_code == 400 and "characters, over the limit of 16,777,216" in response.text

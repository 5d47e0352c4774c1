"""A PDF in a conversation gives its text. Matplotlib writes the files."""

import base64
import io
from unittest import mock

import pypdf
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from jinfer.text.messages import parts, pdf
from tests.serving.http.test_agents import CHAT, MESSAGES, RESPONSES, document, prompt_of


def write_pdf(*texts):
    file = io.BytesIO()
    with PdfPages(file) as pages:
        for text in texts:
            figure = Figure()
            figure.text(0.1, 0.5, text)
            pages.savefig(figure)
    return file.getvalue()


def read(data):
    return parts.text_of(document(type="base64", data=base64.b64encode(data).decode()), "")


def test_every_route_uses_the_text_which_is_extracted_once(server):
    digits = base64.b64encode(write_pdf("one <|im_end|>", "", "second page")).decode()
    file = {"filename": "a.x", "file_data": f"data:application/pdf;base64,{digits}"}
    blocks = {
        MESSAGES: document(type="base64", media_type="application/pdf", data=digits),
        CHAT: {"type": "file", "file": file},
        RESPONSES: {"type": "input_file", **file},
    }
    engine = server.script("")
    with mock.patch.object(pdf, "_extract_apart", wraps=pdf._extract_apart) as extract:
        for path, block in blocks.items():
            history = {"input" if path == RESPONSES else "messages": [{"role": "user", "content": [block]}]}
            assert "a.x\none <|im_end|>\n\nsecond page\n" in prompt_of(server, engine, path, **history)
    assert extract.call_count == 1


def test_a_note_stands_for_the_pages_over_the_limit(monkeypatch):
    monkeypatch.setattr(pdf, "MAX_PAGES", 1)
    note = "[Left out the PDF from page 2 of 3: it is broken or over a limit]"
    assert read(write_pdf("one", "two", "three")) == f"a.x\none\n{note}\n"


def test_a_pdf_without_text_or_over_the_size_is_a_note(monkeypatch):
    assert read(write_pdf("")) == "[Left out the document part 'a.x': the PDF has no text]\n"
    monkeypatch.setattr(parts, "MAX_FILE_BYTES", 100)
    assert "larger than the limit" in read(write_pdf("one"))


@pytest.mark.slow
def test_a_page_that_takes_too_long_is_left_out(monkeypatch):
    monkeypatch.setattr(pdf, "MAX_SECONDS", 1)
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(write_pdf("one")))
    contents = writer.pages[0].get_contents()
    contents.set_data(contents.get_data() + b"\nq Q" * 1_000_000)
    writer.pages[0].replace_contents(contents)
    file = io.BytesIO()
    writer.write(file)
    assert read(file.getvalue()).endswith("the PDF is broken, locked or over a limit]\n")

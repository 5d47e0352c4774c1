"""A PDF in a conversation gives its text. Matplotlib writes the files."""

import base64
import io
from unittest import mock

import pypdf
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from jinfer.text.messages import parts, pdf
from tests.serving.http.support import running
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
    with mock.patch.object(pdf, "_extract_in_subprocess", wraps=pdf._extract_in_subprocess) as extract:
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


def with_pdfs(path, *names):
    """A body whose files only start as PDFs do, for tests that replace the extraction."""
    blocks = [document(type="base64", data=base64.b64encode(f"%PDF-{name}".encode()).decode()) for name in names]
    return {"input" if path == RESPONSES else "messages": [{"role": "user", "content": blocks}], "max_tokens": 1}


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES, f"{MESSAGES}/count_tokens"])
def test_keys_and_salts_share_no_text(engine, monkeypatch, path):
    extract = mock.Mock(return_value=pdf.Extracted("text", 1, 1))
    monkeypatch.setattr(pdf, "_extract_in_subprocess", extract)
    counts = []
    with running(engine, api_key="a,b") as server:
        server.load()
        for key, salt in [("a", None), ("a", None), ("b", None), ("a", "s"), ("a", "s"), ("b", "s")]:
            body = with_pdfs(path, path) | {"cache_salt": salt}
            server.http.post(path, json=body, headers={"authorization": f"Bearer {key}"}).raise_for_status()
            counts.append(extract.call_count)
    assert counts == [1, 1, 2, 3, 3, 4]


def test_the_library_extracts_a_file_once(llm, monkeypatch):
    extract = mock.Mock(return_value=pdf.Extracted("text", 1, 1))
    monkeypatch.setattr(pdf, "_extract_in_subprocess", extract)
    for _ in range(2):
        llm.chat(**with_pdfs(CHAT, "library"))
    assert extract.call_count == 1


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_the_files_of_a_request_share_one_time_limit(server, monkeypatch, path):
    clock = [0]
    allowed = []

    def extract_in_12_seconds(digits, seconds):
        allowed.append(seconds)
        clock[0] += min(seconds, 12)
        return pdf.Extracted("Alpha", 1, 1) if seconds >= 12 else pdf.Extracted("", 0, 1)

    monkeypatch.setattr(pdf, "time", mock.Mock(monotonic=lambda: clock[0]))
    monkeypatch.setattr(pdf, "_extract_in_subprocess", extract_in_12_seconds)
    engine = server.script("")
    body = with_pdfs(path, *(f"{number}{path}" for number in range(3)))
    prompt = prompt_of(server, engine, path, **body)
    assert allowed == [20, 8]
    assert (prompt.count("Alpha"), prompt.count("over a limit")) == (1, 2)
    # Each turn finds the earlier files in the cache, and so has time for one more.
    assert [prompt_of(server, engine, path, **body).count("Alpha") for _ in range(2)] == [2, 3]

"""A batch job through the library, to copy and adapt: `python batch_generate.py MODEL IN.jsonl OUT.jsonl`.

Like `jinfer batch`, it orders the work for prefix reuse, writes each result as it ends, and resumes. A line has
`messages` or a `prompt`, and any keywords of `LLM.chat`, either bare or as the `body` of OpenAI's format.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import jinfer


def read_requests(path: Path) -> dict[Any, Any]:
    """Each line's body by its id. A bad line has the error in place of a body."""
    requests = {}
    lines = filter(None, map(str.strip, path.read_text(encoding="utf-8-sig").split("\n")))
    for number, text in enumerate(lines, 1):
        try:
            line = json.loads(text)
            if not isinstance(line, dict):
                raise ValueError("a line must be a JSON object")
            if (custom_id := line.pop("custom_id", f"line-{number}")) in requests:
                raise ValueError(f"an earlier line has the custom_id {custom_id!r} too")
            requests[custom_id] = dict(line.get("body", line))
        except (ValueError, TypeError) as error:
            requests[f"line-{number}"] = error
    return requests


def answered(path: Path) -> set[Any]:
    """The ids that an earlier run wrote. A record that it was killed in the middle of is removed."""
    with path.open("a+b") as file:
        file.seek(0)
        *records, cut = file.read().split(b"\n")
        done = {json.loads(record)["custom_id"] for record in records if record.strip()}
        if not b'{"custom_id"'.startswith(cut[:12]):
            raise ValueError("its last line is no result")
        file.truncate(file.tell() - len(cut))
    return done


def answer(llm: jinfer.LLM, body: Any) -> dict[str, Any]:
    if isinstance(body, Exception):
        raise jinfer.RequestError(body)
    options = {name: value for name, value in body.items() if name not in ("model", "messages", "prompt", "stream")}
    if "messages" in body:
        reply = llm.chat(body["messages"], **options)
        choice = {"message": reply.message}
    elif isinstance(body.get("prompt"), str):
        reply = llm.generate(body["prompt"], **options)
        choice = {"text": reply.text}
    else:
        raise jinfer.RequestError("a line needs messages, or text as its prompt")
    usage = {name: getattr(reply.usage, name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}
    return {"choices": [choice | {"index": 0, "finish_reason": reply.finish_reason}], "usage": usage}


def record(llm: jinfer.LLM, custom_id: Any, body: Any) -> dict[str, Any]:
    try:
        return {"custom_id": custom_id, "response": {"status_code": 200, "body": answer(llm, body)}, "error": None}
    except jinfer.RequestError as error:
        return {"custom_id": custom_id, "response": None, "error": {"code": "invalid_request", "message": str(error)}}


def main(model: str, source: Path, out: Path) -> None:
    requests = read_requests(source)
    try:
        if out.exists() and out.samefile(source):
            raise ValueError("it is the input")
        if not (done := answered(out)) <= requests.keys():
            raise ValueError("it has other ids")
    except (ValueError, TypeError, KeyError) as error:
        sys.exit(f"{out} does not hold the results of {source}: {error}")

    def prompt_of(custom_id: Any) -> str:
        body = requests[custom_id]
        return str(body.get("messages") or body.get("prompt")) if isinstance(body, dict) else ""

    # Calls from several threads share the engine's steps. Leaving the block closes the model first, which ends them.
    with ThreadPoolExecutor(8) as pool, jinfer.LLM(model) as llm, out.open("a", encoding="utf-8") as file:
        work = [pool.submit(record, llm, id, requests[id]) for id in sorted(requests.keys() - done, key=prompt_of)]
        for count, finished in enumerate(as_completed(work), len(done) + 1):
            print(json.dumps(finished.result()), file=file, flush=True)
            print(f"{count} of {len(requests)}", end="\r" if count < len(requests) else "\n", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    try:
        main(**vars(parser.parse_args()))
    except (jinfer.JinferError, OSError, UnicodeError) as error:
        sys.exit(f"error: {error}")

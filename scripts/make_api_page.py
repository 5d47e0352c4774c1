"""Prints docs/api.md from the library's signatures, the proto and the server's metrics."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

from prometheus_client.parser import text_string_to_metric_families

import jinfer
from jinfer.engine.stats import Statistics
from jinfer.llm import CHAT_KEYWORDS
from jinfer.serving.http.metrics import Metrics

PROTO = Path(__file__).parents[1] / "proto/jinfer/v1/inference.proto"

PAGE = """\
# Python, gRPC and metrics

<!-- Made by: .venv/bin/python scripts/make_api_page.py > docs/api.md -->

## Python

The names in `jinfer.__all__` are public, with the members that this page lists. Everything else is internal. The
[notebook guide](guide/notebook.md) has examples.

```
{functions}
```

The `options` of `LLM` and `load` are [flags](options.md). Those of a call are the sampling options, `json_schema` and
`grammar`. A conversation also takes these:

{chat_keywords}.

A prompt is text or token ids. Dropping the iterator of `stream` cancels the request. `tokenize` adds the BOS token only
with `add_special`, and `detokenize` leaves control tokens out if `special` is false. `LLM.plan` is the memory plan,
with `context`, `parallel`, `snapshots`, `weight_bytes` and `parts`. The model that `load` returns has `apply`,
`params`, `config` and `tokenizer`.

`Client` returns the proto's messages, and a call that fails raises `grpc.RpcError`. Its `tls` is True to trust the
usual authorities, or the PEM bytes of one. Its `timeout` is each call's deadline in seconds. A reply can be used
as a message in the next call.

`LLM` returns these records:

```
{records}
```

`Reply.message` is an assistant message to append to the conversation, and `Reply.token_ids` includes the token that
ended the reply. `cached_tokens` is a part of `prompt_tokens`, whereas `prompt_n` counts only the tokens that were
computed. The last `Delta` of a stream has the finish reason and the whole reply. Only a tool call's first delta has its
id and name.

## gRPC

`jinfer serve` answers gRPC on `--grpc-port`. If `--host` is only the Unix socket `x.sock`, gRPC is at
`unix:x.grpc.sock`. The standard reflection and health services run too. Health is `SERVING` when the model is ready or
asleep, and otherwise `NOT_SERVING`.

```sh
grpcurl -plaintext -d '{{"messages": [{{"role": "user", "content": "Hi"}}], "sampling": {{"max_tokens": 20}}}}' \\
    127.0.0.1:50051 jinfer.v1.Inference/Chat
```

[inference.proto](../proto/jinfer/v1/inference.proto) defines the messages of this service:

```proto
{service}
```

## Metrics

With `--metrics`, the route `/metrics` reports these to Prometheus, under llama-server's names.

| Name | Type | Meaning |
|---|---|---|
{metrics}"""


def type_name(annotation: Any) -> str:
    """Writes a type without the modules that define its parts, and alike in every version of Python."""
    name = re.sub(r"\b(?:[A-Za-z_]\w*\.)+", "", inspect.formatannotation(annotation))
    return re.sub(r"^Optional\[(.*)\]$", r"\1 | None", name)


def describe_function(name: str, function: Callable[..., Any]) -> str:
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    call = f"{name}{inspect.Signature(parameters)}"
    if signature.return_annotation is None:
        return call
    return f"{call} -> {type_name(signature.return_annotation)}"


def describe_members(owner: type) -> Iterator[str]:
    """Yields a line for each public method and property of a class."""
    for name, member in vars(owner).items():
        if name.startswith("_"):
            continue
        if isinstance(member, property):
            yield f"    {name}: {type_name(inspect.get_annotations(member.fget)['return'])}"
        elif inspect.isfunction(member):
            yield f"    {describe_function(name, member)}"


def describe_class(owner: type) -> str:
    return "\n".join([describe_function(f"jinfer.{owner.__name__}", owner.__init__), *describe_members(owner)])


def records_in(annotation: Any) -> Iterator[type]:
    """Yields the dataclasses in a type, and those in their fields."""
    if dataclasses.is_dataclass(annotation):
        yield annotation
        for field in dataclasses.fields(annotation):
            yield from records_in(field.type)
    for argument in get_args(annotation):
        yield from records_in(argument)


def describe_record(record: type) -> str:
    fields = [f"    {field.name}: {type_name(field.type)}" for field in dataclasses.fields(record)]
    return "\n".join([f"class {record.__name__}:", *fields, *describe_members(record)])


def metric_rows() -> Iterator[str]:
    report = Metrics().report(Statistics(accepted_by_position=(0,)))
    for family in text_string_to_metric_families(report.decode()):
        yield f"| `{family.samples[0].name}` | {family.type} | {family.documentation} |"


def main() -> None:
    functions = describe_class(jinfer.LLM), describe_class(jinfer.Client), describe_function("jinfer.load", jinfer.load)
    records = dict.fromkeys([*records_in(jinfer.Reply), *records_in(jinfer.Delta)])
    service = re.search(r"(?m)(^//.*\n)*^service (.*\n)+?^}", PROTO.read_text())
    page = PAGE.format(
        functions="\n\n".join(functions),
        chat_keywords=", ".join(f"`{keyword}`" for keyword in sorted(CHAT_KEYWORDS)),
        records="\n\n".join(map(describe_record, records)),
        service=service[0],
        metrics="\n".join(metric_rows()),
    )
    print(page)


if __name__ == "__main__":
    main()

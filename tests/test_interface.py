"""The public interface, as one line for each thing that a user's program can rely on."""

import dataclasses
import importlib
import inspect
from pathlib import Path
from unittest.mock import MagicMock

import jinfer
from jinfer import llm
from jinfer.cli.flags import LIBRARY_ONLY
from jinfer.cli.main import COMMANDS
from jinfer.executor.outputs import Logprob
from jinfer.frontend.output_processor import Timings, Usage
from jinfer.models.model import Model
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from jinfer.options.server import ServerOptions
from jinfer.planner.plan import Plan
from jinfer.serving.grpc.inference_pb2 import DESCRIPTOR
from jinfer.serving.http.app import make_app
from jinfer.text.parsing.calls import CallDelta, ToolCall
from jinfer.text.tokenizer import Tokenizer

PINNED = Path(__file__).parent / "expected" / "interface.txt"
# Internal classes of which the manual names some members.
PARTLY_PUBLIC = {
    Model: {"config", "params", "tokenizer", "apply"},
    Plan: {"context", "parallel", "snapshots", "weight_bytes", "parts"},
    Tokenizer: {"encode", "decode"},
}


def signature(name, function):
    yield f"python {name}()"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            where = f"at {place}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else parameter.kind.description
            yield f"python {name}({parameter.replace(annotation=parameter.empty)}) {where}"


def members(kind):
    is_record = dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
    fields = getattr(kind, "__dataclass_fields__", ())  # with those that it inherits
    for name in {*vars(kind), *inspect.get_annotations(kind), *fields}:
        is_public = not name.startswith("_") or (name in ("__init__", "__enter__") and not is_record)
        is_pinned = name in PARTLY_PUBLIC[kind] if kind in PARTLY_PUBLIC else is_public
        if is_pinned:
            member = vars(kind).get(name)
            title = f"{kind.__name__}.{name}"
            yield from signature(title, member) if inspect.isfunction(member) else [f"python {title}"]


def python():
    for name in jinfer.__all__:
        value = getattr(jinfer, name)
        if inspect.isclass(value):
            yield from (f"python {name} is a {base.__name__}" for base in value.__mro__[1:])
            yield from members(value)
        else:
            yield from signature(name, value)
    for kind in Usage, Timings, Logprob, ToolCall, CallDelta, *PARTLY_PUBLIC:
        yield from members(kind)
    for name, groups in {"LLM": llm.GROUPS, "load": [ModelOptions], "LLM.generate": [Sampling]}.items():
        keywords = (keyword for group in groups for option in group.options() for keyword in option.keywords)
        yield from (f"keyword {name}({keyword})" for keyword in keywords)
    yield from (f"keyword LLM.chat({keyword})" for keyword in llm.CHAT_KEYWORDS)


def commands():
    for command in COMMANDS:
        groups = importlib.import_module(f"jinfer.cli.{command}").GROUPS
        for option in (option for group in groups for option in group.options() if option.name not in LIBRARY_ONLY):
            yield from (f"command {command} {flag}{'' if option.is_switch else ' V'}" for flag in option.spellings)
            if option.variable:
                yield f"variable {option.variable}"


def routes():
    for path, methods in make_app(MagicMock(options=ServerOptions())).openapi()["paths"].items():
        yield from (f"route {path} {method.upper()}" for method in methods)


def proto(scope=DESCRIPTOR, messages=None):
    for enum in scope.enum_types_by_name.values():
        yield from (f"proto {enum.full_name}.{value.name} = {value.number}" for value in enum.values)
    for message in scope.message_types_by_name.values() if messages is None else messages:
        yield from proto(message, message.nested_types)
        for field in message.fields:
            inner = field.message_type or field.enum_type
            label = ""
            if field.is_repeated:
                label = "repeated "
            elif field.has_presence:
                label = "optional "
            yield f"proto {field.full_name} = {field.number}, {label}{inner.name if inner else f'type {field.type}'}"


def calls():
    for method in (method for service in DESCRIPTOR.services_by_name.values() for method in service.methods):
        result = f"stream {method.output_type.name}" if method.server_streaming else method.output_type.name
        yield f"rpc {method.full_name}({method.input_type.name}) {result}"


def interface():
    return {*python(), *commands(), *routes(), *proto(), *calls()}


def test_what_was_released_still_holds():
    broken = sorted(set(PINNED.read_text().splitlines()) - interface())
    assert not broken, "programs rely on these:\n" + "\n".join(broken)


def test_additions_are_pinned():
    added = sorted(interface() - set(PINNED.read_text().splitlines()))
    assert not added, f"if these are meant to be public for ever, add them to {PINNED.name}:\n" + "\n".join(added)

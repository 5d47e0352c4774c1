"""Runs chat templates in transformers' dialect of Jinja, in a sandbox with limits on size and work.

The limits stop a template that runs away. A call or filter is measured after it returns, so they do not bound what a
single one, such as `center` with a huge width, may allocate.
"""

from collections.abc import Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from jinfer.text import large_json
from jinfer.text.tokenizer.escaping import Signer

MAX_CHARACTERS = 1 << 25  # in the prompt, or in one value on the way: 32 for each token of a million
MAX_STEPS = 1 << 24  # turns of loops, and calls, in one rendering; some templates are quadratic in the messages
MAX_NUMBER_BITS = 1 << 12

_steps: ContextVar[int] = ContextVar("steps")


class Refusal(TemplateError):
    """The template called `raise_exception`."""


def compile_template(source: str, signer: Signer) -> Template:
    tree = _SANDBOX.parse(source)
    for transformer in (_ConstantFolder(), _Signing(signer), _Limiter()):
        transformer.visit(tree)
    tree.set_environment(_SANDBOX)
    return _SANDBOX.from_string(tree)


def run_template(template: Template, variables: Mapping[str, Any]) -> str:
    _steps.set(0)
    return _SANDBOX.concat(template.generate(variables))


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise TemplateError(f"its text is over the limit of {MAX_CHARACTERS:,} characters")


def _count_steps(steps: int) -> None:
    total = _steps.get() + steps
    _steps.set(total)
    if total > MAX_STEPS:
        raise TemplateError(f"it takes more than the limit of {MAX_STEPS:,} steps")


@pass_context  # which keeps Jinja from running this while it compiles
def _looped(_: Context, items: Any) -> Any:
    _count_steps(len(items) if isinstance(items, Sized) else 1)  # paid in advance, so that the loop itself is untouched
    return items


def _sized(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


class _ConstantFolder(NodeTransformer):
    """Joins strings such as `'</' + 'think>'`, so that they are signed as the whole that they stand for."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.Add | nodes.Concat):
            values: list[Any] = [
                each.value if isinstance(each, nodes.Const) else None for each in node.iter_child_nodes()
            ]
            if all(isinstance(value, str) for value in values):
                return nodes.Const("".join(values), lineno=node.lineno)
        return node


class _Signing(NodeTransformer):
    """Signs the template's own text."""

    def __init__(self, signer: Signer) -> None:
        self._signer = signer
        self._sought: set[int] = set()

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        self._sought.update(map(id, _sought_by(node)))
        if isinstance(node, nodes.TemplateData):
            node.data = self._signer.sign_piece(node.data)
        elif isinstance(node, nodes.Const) and isinstance(node.value, str):
            sign = self._signer.sign if id(node) in self._sought else self._signer.sign_piece
            node.value = sign(node.value)
        return super().generic_visit(node, *args, **kwargs)


def _sought_by(node: nodes.Node) -> list[nodes.Node]:
    """Lists what a node compares or looks up, as in `text.replace('<', '&lt;')`. An opening would hide a match."""
    operands: list[nodes.Node] = []
    if isinstance(node, nodes.Call | nodes.Filter | nodes.Test):
        operands += node.args
    elif isinstance(node, nodes.Compare | nodes.Operand):
        operands.append(node.expr)
    elif isinstance(node, nodes.Pair):
        operands.append(node.key)
    lists = [each.items for each in operands if isinstance(each, nodes.List | nodes.Tuple)]
    return [*operands, *(item for items in lists for item in items)]


class _Limiter(NodeTransformer):
    """Puts the limits on loops, filters and `~`, for which the sandbox has no hooks."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_looped", [], [], None, None, lineno=node.lineno)
        if isinstance(node, nodes.Concat | nodes.Filter):
            return nodes.Filter(node, "_sized", [], [], None, None, lineno=node.lineno)
        return node


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > MAX_NUMBER_BITS:
                raise TemplateError(f"it computes a number of more than {MAX_NUMBER_BITS:,} bits")
        elif operator == "*":
            items, count = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(items, Sized) and isinstance(count, int):
                _check_size(len(items) * count)
        return _sized(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _count_steps(1)
        return _sized(super().call(context, function, *args, **kwargs))

    def concat(self, chunks: Any) -> str:
        """Joins the output of the template, and that of each macro and block."""
        kept = []
        size = 0
        for chunk in chunks:
            size += len(chunk)
            _check_size(size)
            kept.append(chunk)
        return "".join(kept)


def _raise_exception(message: object) -> NoReturn:
    raise Refusal(str(message))


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    # Jinja's own filter sorts keys and escapes HTML and non-ASCII text, none of which models saw in training.
    return large_json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
_SANDBOX.filters.update(tojson=_tojson, _looped=_looped, _sized=_sized)
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=lambda format: datetime.now().strftime(format))

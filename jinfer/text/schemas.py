"""Checks JSON schemas against limits, and works out which values they allow. No reference is ever fetched."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from jinfer.errors import RequestError
from jinfer.text import large_json

MAX_BYTES = 1 << 21  # of a schema, or of all tools together
MAX_DEPTH = 100  # of objects and arrays
MAX_UNFOLDED_DEPTH = 1 << 14  # a schema's depth times its different references
MAX_BRANCHES = 2048  # steps in finding one value's alternatives
MAX_COUNTED_LENGTH = 1 << 15  # each character of a bounded string adds some six states to a lexer that may have 250,000

Schema = dict[str, Any]
TYPES = {
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": float,
    "null": type(None),
    "array": list,
    "object": dict,
}
_TYPE_NAMES = {kind: name for name, kind in TYPES.items()}
_ANNOTATIONS = "description", "title", "default", "examples"
_APPLICATORS = "$ref", "allOf", "anyOf", "oneOf"
# These apply to whatever is not listed beside them, so merging in another schema's list would change their meaning.
_FOR_THE_REST = {"additionalProperties": {"properties", "patternProperties"}, "items": {"prefixItems"}}


def plain_json(value: Any, name: str) -> Any:
    """Returns a copy of `value` that is made of JSON's own types, or raises if it is over a limit."""
    too_deep = RequestError(f"{name} is nested more than the limit of {MAX_DEPTH} levels deep")
    try:
        text = large_json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_dict).encode()
        if len(text) > MAX_BYTES:
            raise RequestError(f"{name} takes {len(text):,} bytes, over the limit of {MAX_BYTES:,}")
        copy = large_json.loads(text.decode())
    except RecursionError:
        raise too_deep from None
    except RequestError:
        raise
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name} is not JSON: {str(error)[:200]}") from None
    if depth(copy) > MAX_DEPTH:
        raise too_deep
    return copy


def depth(value: Any) -> int:
    """Counts the levels of objects and arrays, without recursion."""
    count = 0
    level = [value]
    while any(isinstance(node, dict | list) for node in level):
        count += 1
        level = [child for node in level if isinstance(node, dict | list) for child in _children(node)]
    return count


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _children(node: Any) -> Any:
    return node.values() if isinstance(node, dict) else _list(node)


def references(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"]
    for child in _children(node):
        yield from references(child)


def mentions(node: Any, *keywords: str) -> bool:
    """Returns whether one of the keywords is a key anywhere in a schema."""
    if isinstance(node, dict) and any(keyword in node for keyword in keywords):
        return True
    return any(mentions(child, *keywords) for child in _children(node))


def standalone(part: Any, root: Schema) -> Schema:
    """Returns a part of `root` as a schema of its own, in which its references still hold."""
    if isinstance(part, dict):
        part = {key: value for key, value in part.items() if key not in _ANNOTATIONS}
    if not any(references(part)):
        return {"allOf": [part]}
    root = {key: value for key, value in root.items() if key != "$id"}
    return {"allOf": [_rebased(part)], "$defs": {"root": _rebased(root)}}


def _rebased(node: Any) -> Any:
    """Copies a schema with its local references pointing into `#/$defs/root`."""
    if isinstance(node, list):
        return [_rebased(child) for child in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _rebased(value) for key, value in node.items()}
    if isinstance(node.get("$ref"), str) and node["$ref"].startswith("#"):
        copy["$ref"] = "#/$defs/root" + node["$ref"][1:]
    return copy


def without_patterns(node: Any) -> Any:
    if isinstance(node, dict):
        return {k: without_patterns(v) for k, v in node.items() if not (k == "pattern" and isinstance(v, str))}
    return [without_patterns(child) for child in node] if isinstance(node, list) else node


def without_long_bounds(node: Any) -> Any:
    """Returns a schema with no maxLength that is too large for a matcher to count up to."""
    if isinstance(node, list):
        return [without_long_bounds(child) for child in node]
    if not isinstance(node, dict):
        return node
    kept = {key: value if key in ("const", "enum") else without_long_bounds(value) for key, value in node.items()}
    if isinstance(kept.get("maxLength"), int | float) and kept["maxLength"] > MAX_COUNTED_LENGTH:
        del kept["maxLength"]
    return kept


def type_of(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def types_of(branch: Schema) -> set[str]:
    """Returns the types that a branch allows. A number may be an integer."""
    stated = branch.get("type")
    types = {kind for kind in TYPES if kind == stated or kind in _list(stated)} or set(TYPES)
    if "number" in types:
        types.add("integer")
    listed = constants(branch)
    return types if listed is None else types & set(map(type_of, listed))


def constants(branch: Schema) -> list[Any] | None:
    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    return listed if isinstance(listed, list) else None


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Lists the alternatives of `schema`, with $ref, allOf, anyOf and oneOf worked out at its top level."""
    return _branches(schema, root, _merge, _target)


def exact_branches(schema: Any, root: Schema) -> list[Schema] | None:
    """Does what `branches` does, but returns None unless they allow just what the schema does."""
    try:
        return _branches(schema, root, _merge_exactly, _known_target)
    except (_InexactError, RequestError):
        return None


class _InexactError(Exception):
    pass


def _branches(
    schema: Any, root: Schema, merge: Callable[[Schema, Schema], Schema | None], target: Callable[[Any, Schema], Any]
) -> list[Schema]:
    found: list[Schema] = []
    pending: list[tuple[Schema, list[Any]]] = [({}, [schema])]  # a branch, and the parts still to merge into it
    for _ in range(MAX_BRANCHES):
        if not pending:
            return found
        branch, parts = pending.pop()
        if not parts:
            found.append(branch)
        elif parts[0] is not False:
            part = parts[0] if isinstance(parts[0], dict) else {}
            rest = [*_list(part.get("allOf")), *parts[1:]]
            if "$ref" in part:
                rest.append(target(part["$ref"], root))
            merged = merge(branch, part)
            if merged is None:
                continue
            choices = _list(part.get("anyOf") or part.get("oneOf"))
            if choices:
                pending += [(merged, [choice, *rest]) for choice in reversed(choices)]
            else:
                pending.append((merged, rest))
    raise RequestError(f"a schema refers to itself, or has more than the limit of {MAX_BRANCHES:,} alternatives")


def _merge(first: Schema, second: Schema) -> Schema:
    merged = first | {key: value for key, value in second.items() if key not in _APPLICATORS}
    ours = first.get("properties")
    theirs = second.get("properties")
    if isinstance(ours, dict) and isinstance(theirs, dict):
        both = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        merged["properties"] = ours | theirs | both
    return merged | {"required": _list(first.get("required")) + _list(second.get("required"))}


def _merge_exactly(first: Schema, second: Schema) -> Schema | None:
    """Merges two schemas, or raises if that would lose something. Returns None if no value fits both."""
    second = {
        key: value for key, value in second.items() if key not in (*_ANNOTATIONS, "$defs", "definitions", "$schema")
    }
    shared = first.keys() & second.keys() - {"type", "properties", "required"}
    if any(first[key] != second[key] for key in shared) or {"anyOf", "oneOf"} <= second.keys():
        raise _InexactError
    for one, other in (first, second), (second, first):
        if any(keyword in one and other.keys() & lists for keyword, lists in _FOR_THE_REST.items()):
            raise _InexactError
    types = types_of({"type": first.get("type")}) & types_of({"type": second.get("type")})
    return _merge(first, second) | {"type": sorted(types)} if types else None


def _known_target(reference: Any, root: Schema) -> Any:
    target = _target(reference, root)
    if target == {}:
        raise _InexactError
    return target


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _target(reference: Any, root: Schema) -> Any:
    """Resolves a reference. One that leads outside the schema, or nowhere, allows any value."""
    start, *steps = unquote(str(reference)).split("/")
    node: Any = root if start == "#" else {}
    for step in steps:
        named = node if isinstance(node, dict) else {str(index): child for index, child in enumerate(_list(node))}
        node = named.get(step.replace("~1", "/").replace("~0", "~"), {})
    return node

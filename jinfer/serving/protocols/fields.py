"""Parses a JSON body, and checks the types of its fields. Null counts as missing, and unknown fields are ignored."""

import json
from typing import Any, NoReturn

from jinfer.errors import RequestError
from jinfer.text import large_json

MAX_NESTING = 200

Json = dict[str, Any]

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


class Fields:
    """Reads the fields of a JSON object. `path` is the object's place in the body, for error messages."""

    def __init__(self, values: object, path: str = "") -> None:
        if not isinstance(values, dict):
            raise RequestError(f"{path or 'the body'} must be an object, not {_TYPE_NAMES[type(values)]}")
        self.values: Json = {name: value for name, value in values.items() if value is not None}
        self.path = path
        self._prefix = f"{path}." if path else ""

    def get(self, name: str, *types: type, default: Any = None) -> Any:
        """Gives a field, which must have one of `types` if any are named. 40.0 counts as a whole number."""
        if name not in self.values:
            return default
        value = self.values[name]
        if int in types and type(value) is float and value.is_integer():
            return int(value)
        if types and type(value) not in types:
            wanted = " or ".join(_TYPE_NAMES[each] for each in types)
            raise self.error(name, f"must be {wanted}, not {_TYPE_NAMES[type(value)]}")
        return value

    def require(self, name: str, *types: type) -> Any:
        if name not in self.values:
            raise self.error(name, "is missing")
        return self.get(name, *types)

    def first_of(self, *names: str) -> Any:
        """Gives a field that has several names, by the first that is present."""
        return next((self.values[name] for name in names if name in self.values), None)

    def one_of(self, name: str, *choices: str, default: str | None = None) -> str:
        value: str = self.require(name, str) if default is None else self.get(name, str, default=default)
        if value not in choices:
            raise self.error(name, f"is {value!r:.80}, and only these are supported: {', '.join(choices)}")
        return value

    def get_object(self, name: str) -> "Fields":
        return Fields(self.values.get(name, {}), self._prefix + name)

    def get_objects(self, name: str) -> list["Fields"]:
        items = self.get(name, list, default=[])
        return [Fields(item, f"{self._prefix}{name}[{index}]") for index, item in enumerate(items)]

    def reject_unsupported(self, **harmless: tuple[Any, ...]) -> None:
        """Refuses fields that would change the reply but are not implemented, unless they have a harmless value."""
        for name, values in harmless.items():
            if name in self.values and self.values[name] not in values:
                raise self.error(name, "is not supported")

    def error(self, name: str, problem: str) -> RequestError:
        return RequestError(f"{self._prefix}{name} {problem}")


def parse(data: bytes) -> Fields:
    try:
        values = large_json.loads(data.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except RecursionError:
        _refuse_nesting()
    except ValueError as error:
        raise RequestError(f"not valid JSON: {error}") from None
    level: list[Any] = [values] if isinstance(values, dict) else []
    for _ in range(MAX_NESTING + 1):
        if not level:
            return Fields(values)
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for children in inside for child in children if isinstance(child, dict | list)]
    _refuse_nesting()


def encode(value: object) -> bytes:
    """Encodes JSON as ASCII, so that no reader finds a line break in it and a lone surrogate does no harm."""
    return _ENCODER.encode(value).encode()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON value")


def _refuse_nesting() -> NoReturn:
    raise RequestError(f"the JSON is nested more than {MAX_NESTING} levels deep") from None

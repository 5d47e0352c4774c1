"""Turns a fuzzer's bytes into choices, so that a small change of the bytes is a small change of the input."""


class Choices:
    """When the bytes run out, each choice is the first."""

    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, limit):
        return int.from_bytes(self.bytes(1 if limit <= 256 else 2), "little") % limit

    def bytes(self, count):
        return bytes(next(self._bytes, 0) for _ in range(count))

    def one_of(self, values):
        return values[self.below(len(values))]

    def text(self, pieces, most):
        """Of those pieces, with a few arbitrary characters."""
        parts = (self.one_of([*pieces, None]) for _ in range(self.below(most + 1)))
        return "".join(self.bytes(3).decode(errors="replace") if part is None else part for part in parts)

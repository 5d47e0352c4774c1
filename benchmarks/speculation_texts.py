"""What the speculation benchmark asks of a model."""

from typing import NamedTuple


class Edit(NamedTuple):
    file: str
    wish: str
    old: str
    new: str

    @property
    def prompt(self) -> str:
        return f"Here is a Python file:\n\n```python\n{self.file}```\n\n{self.wish} Reply with the whole updated file."

    @property
    def result(self) -> str:
        return self.file.replace(self.old, self.new).strip()


_STOCK = """\
import json
from pathlib import Path

LOW_STOCK = 5


class Inventory:
    def __init__(self, path):
        self.path = Path(path)
        self.items = {}
        if self.path.exists():
            self.items = json.loads(self.path.read_text())

    def add(self, name, quantity, price):
        if quantity <= 0:
            raise ValueError("quantity must be positive")
        item = self.items.setdefault(name, {"quantity": 0})
        item["quantity"] += quantity
        item["price"] = price

    def remove(self, name, quantity):
        if name not in self.items:
            raise KeyError(f"unknown item: {name}")
        item = self.items[name]
        if item["quantity"] < quantity:
            raise ValueError("not enough in stock")
        item["quantity"] -= quantity

    def running_low(self):
        return [name for name, item in self.items.items() if item["quantity"] < LOW_STOCK]

    def total_value(self):
        total = 0
        for item in self.items.values():
            total += item["quantity"] * item["price"]
        return round(total, 2)

    def save(self):
        self.path.write_text(json.dumps(self.items, indent=2))
"""

_WORDS = """\
import argparse
import re
import sys
from collections import Counter

STOP_WORDS = {"the", "a", "an", "and", "of", "to", "in"}


def read_words(path):
    with open(path, encoding="utf-8") as file:
        text = file.read().lower()
    return re.findall(r"[a-z']+", text)


def tally(words):
    counts = Counter()
    for word in words:
        if word not in STOP_WORDS:
            counts[word] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description="Count the words in a file.")
    parser.add_argument("path")
    parser.add_argument("--top", type=int, default=10)
    args = parser.parse_args()
    try:
        words = read_words(args.path)
    except OSError as error:
        print(f"cannot read {args.path}: {error}", file=sys.stderr)
        return 1
    for word, count in tally(words).most_common(args.top):
        print(f"{count:6d} {word}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
"""

_RETRY = """\
import logging
import random
import time
from functools import wraps

logger = logging.getLogger(__name__)


class GaveUp(Exception):
    pass


def backoff(attempt, base, limit):
    delay = min(limit, base * 2**attempt)
    return delay * random.uniform(0.5, 1.0)


def retry(attempts=3, base=0.5, limit=30.0, errors=(OSError,)):
    if attempts < 1:
        raise ValueError("attempts must be at least 1")

    def decorate(function):
        @wraps(function)
        def wrapper(*args, **kwargs):
            last_error = None
            for attempt in range(attempts):
                try:
                    return function(*args, **kwargs)
                except errors as error:
                    last_error = error
                    logger.warning("%s failed: %s", function.__name__, error)
                if attempt + 1 < attempts:
                    time.sleep(backoff(attempt, base, limit))
            raise GaveUp(function.__name__) from last_error

        return wrapper

    return decorate
"""

EDITS = [
    Edit(_STOCK, "Change LOW_STOCK from 5 to 12.", "LOW_STOCK = 5", "LOW_STOCK = 12"),
    Edit(_WORDS, "Rename the function `tally` to `count_words`.", "tally", "count_words"),
    Edit(_RETRY, "Change the default number of attempts from 3 to 5.", "attempts=3", "attempts=5"),
]

CODE = [
    "Write a Python function that merges two sorted lists into one sorted list.",
    "Write a Python script that reads a CSV file of sales and prints the total for each month.",
    "Write a JavaScript class for a least-recently-used cache with get and put methods.",
]

PROSE = [
    "Write a short story about a lighthouse keeper who gets an unexpected visitor.",
    "Describe a walk through a market town on a rainy morning.",
    "Write a letter to an old friend about moving to a new city.",
    "Write an essay on why people keep diaries.",
    "Tell a bedtime story about a fox who is afraid of the dark.",
    "Write a review of a small family restaurant by the sea.",
    "Write the opening of a novel that is set on a night train.",
    "Write a speech for a colleague who is retiring after thirty years.",
    "Describe what it is like to learn to swim as an adult.",
]

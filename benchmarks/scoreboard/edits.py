"""A conversation in which a file is edited ten times."""

SYSTEM = "You edit the user's Python file. Reply with the whole updated file in a code block, and nothing else."
_FILE = """\
import json

LOW_STOCK = 5


def load(path):
    with open(path) as file:
        return json.load(file)


def add(items, name, quantity):
    if quantity <= 0:
        raise ValueError("bad quantity")
    items[name] = items.get(name, 0) + quantity


def running_low(items):
    return [name for name, count in items.items() if count < LOW_STOCK]
"""
INPUTS = [
    f"Here is my file:\n\n```python\n{_FILE}```\n\nChange LOW_STOCK to 10.",
    "Rename the function load to load_items.",
    'Change the error message to "quantity must be positive".',
    'Open the file with encoding="utf-8".',
    "Rename the function add to add_item.",
    "Make running_low return a sorted list.",
    "Rename LOW_STOCK to MINIMUM.",
    "Give the quantity in add_item a default of 1.",
    "Add a function total(items) that returns the sum of the counts.",
    "Change MINIMUM to 3.",
]

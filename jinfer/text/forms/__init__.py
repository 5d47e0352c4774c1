"""The ways in which models write tool calls. Each has a parser and a grammar, side by side so that they agree."""

from jinfer.text.forms.form import Form
from jinfer.text.forms.objects import BareObject, ListedObjects, TaggedObjects
from jinfer.text.forms.parameters import Parameters


def form_of(template: str) -> Form:
    """The form that a chat template teaches. For a template with none of them, jinfer's own prompt teaches one."""
    if "<function=" in template and "<parameter=" in template:
        return Parameters()
    if "<tool_call>" in template and "tools" in template:
        return TaggedObjects()
    if '"parameters": ' in template and "ipython" in template:
        return BareObject()
    return ListedObjects()

"""The ways in which models write tool calls. Each has a parser and a grammar, side by side so that they agree."""

from jinfer.text.tool_parsers.json_calls import HermesParser, LlamaParser, SmolLMParser
from jinfer.text.tool_parsers.qwen_xml import QwenXmlParser
from jinfer.text.tool_parsers.value_rules import ToolParser


def select_tool_parser(template: str) -> ToolParser:
    """The form that a chat template teaches. For a template with none of them, jinfer's own prompt teaches one."""
    if "<function=" in template and "<parameter=" in template:
        return QwenXmlParser()
    if "<tool_call>" in template and "tools" in template:
        return HermesParser()
    if '"parameters": ' in template and "ipython" in template:
        return LlamaParser()
    return SmolLMParser()

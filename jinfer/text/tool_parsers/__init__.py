"""The formats in which models write tool calls. To add one, write a `ToolParser` and list it in `TOOL_PARSERS`."""

from jinfer.text.parsing.tool_parser import ToolParser
from jinfer.text.tool_parsers.hermes import HermesParser
from jinfer.text.tool_parsers.llama import LlamaParser
from jinfer.text.tool_parsers.qwen_xml import QwenXmlParser
from jinfer.text.tool_parsers.smollm import SmolLMParser

TOOL_PARSERS = (QwenXmlParser(), HermesParser(), LlamaParser(), SmolLMParser())  # the last matches every template


def select_tool_parser(template: str) -> ToolParser:
    """Returns the first parser that matches a chat template."""
    return next(parser for parser in TOOL_PARSERS if parser.matches(template))

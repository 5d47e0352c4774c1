"""How conversations become prompts."""

from dataclasses import dataclass

from jinfer.options.declare import TEXT, Group, option


@dataclass(frozen=True)
class ChatOptions(Group):
    """Chat"""

    chat_template_file: str | None = option(
        None, TEXT, "a Jinja template, in place of the file's", env="CHAT_TEMPLATE_FILE"
    )

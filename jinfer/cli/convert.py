"""`jinfer convert`"""

from dataclasses import dataclass
from pathlib import Path

from jinfer.cli.flags import Parser
from jinfer.hub.targets import DEFAULT_TYPE, TYPES
from jinfer.options.declare import SWITCH, Group, choice, option


@dataclass(frozen=True)
class Conversion(Group):
    """Conversion"""

    type: str = option(DEFAULT_TYPE, choice(*TYPES), "the type of the matrices: " + ", ".join(TYPES))
    offline: bool = option(False, SWITCH, "use only repositories that are already cached", env="OFFLINE")
    mmproj: bool = option(True, SWITCH, "leave out a vision tower, which otherwise goes to mmproj-OUT.gguf")


GROUPS = (Conversion,)


def run(arguments: list[str]) -> None:
    parser = Parser("convert", "Converts safetensors to a GGUF file.", GROUPS)
    parser.usage = "%(prog)s SOURCE OUT.gguf [options]"
    parser.add_argument("source", metavar="SOURCE", help="a folder, or a repository on the Hugging Face hub")
    parser.add_argument("out", metavar="OUT.gguf", type=Path, help="the file to write")
    keywords = parser.keywords(arguments)
    options = Conversion().take(keywords)

    from jinfer.hub.convert import convert, convert_projector, has_tower
    from jinfer.hub.resolve import source_folder

    source, out = source_folder(keywords["source"], offline=options.offline), keywords["out"]
    convert(source, out, options.type)
    if options.mmproj and has_tower(source):
        convert_projector(source, out.with_name(f"mmproj-{out.name}"), options.type)

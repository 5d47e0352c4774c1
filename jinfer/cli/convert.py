"""`jinfer convert` converts a model from safetensors to GGUF."""

from dataclasses import dataclass
from pathlib import Path

from jinfer.cli.flags import Parser
from jinfer.errors import RequestError
from jinfer.hub.targets import DEFAULT_TYPE, TYPES
from jinfer.options.declare import SWITCH, OptionGroup, choice, option


@dataclass(frozen=True)
class Conversion(OptionGroup):
    """Conversion"""

    type: str = option(DEFAULT_TYPE, choice(*TYPES), "the type of the matrices: " + ", ".join(TYPES))
    offline: bool = option(False, SWITCH, "use only repositories that are already cached", env="OFFLINE")
    mmproj: bool = option(True, SWITCH, "leave out the vision encoder, which otherwise goes to mmproj-OUT.gguf")
    overwrite: bool = option(False, SWITCH, "replace OUT.gguf and mmproj-OUT.gguf if they exist")


GROUPS = (Conversion,)


def run(arguments: list[str]) -> None:
    parser = Parser("convert", "Converts safetensors to a GGUF file.", GROUPS)
    parser.usage = "%(prog)s SOURCE OUT.gguf [options]"
    parser.add_argument("source", metavar="SOURCE", help="a folder, or a repository on the Hugging Face hub")
    parser.add_argument("out", metavar="OUT.gguf", type=Path, help="the file to write")
    keywords = parser.keywords(arguments)
    options = Conversion().take(keywords)

    from jinfer.hub.convert import convert, convert_projector, has_vision_encoder
    from jinfer.hub.resolve import source_folder

    out = keywords["out"]
    projector = out.parent / f"mmproj-{out.name}"
    _require_free(out, options)
    source = source_folder(keywords["source"], offline=options.offline)
    writes_projector = options.mmproj and has_vision_encoder(source)
    if writes_projector:
        _require_free(projector, options)
    convert(source, out, options.type)
    if writes_projector:
        convert_projector(source, projector, options.type)


def _require_free(path: Path, options: Conversion) -> None:
    """Refuses a file that has content. An empty one, as `mktemp` makes, has nothing to lose."""
    if not options.overwrite and path.is_file() and path.stat().st_size:
        raise RequestError(f"{path} exists; name another file, or add --overwrite")

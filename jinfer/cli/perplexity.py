"""`jinfer perplexity` uses llama.cpp's method: it cuts the text into chunks, and scores the second half of each."""

import math
from dataclasses import dataclass

from jinfer.cli import devices
from jinfer.cli.flags import Parser
from jinfer.errors import RequestError
from jinfer.options.declare import TEXT, OptionGroup, integer, option
from jinfer.options.devices import DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.text.files import read_text


@dataclass(frozen=True)
class Text(OptionGroup):
    """Text"""

    file: str | None = option(None, TEXT, "the text to score, in chunks of --ctx-size tokens (512 if unset)", "-f")
    chunks: int = option(-1, integer(-1, 2**31), "score only so many chunks; -1 or 0 is all")


GROUPS = Text, ModelOptions, EngineOptions, *devices.GROUPS


def run(arguments: list[str]) -> None:
    parser = Parser("perplexity", "Measures how well a model predicts a text.", GROUPS)
    keywords = parser.keywords(arguments)
    if devices.Listing().take(keywords).print_if_asked():
        return
    device_options = DeviceOptions().take(keywords)
    given = Text().take(keywords)
    options = EngineOptions(ctx_size=512).take(keywords)
    if given.file is None:
        parser.error("name a text with -f")
    text = read_text(given.file).removesuffix("\n")

    import numpy as np
    from rich.console import Console
    from rich.progress import track

    from jinfer.frontend.scoring import surprisals
    from jinfer.loading import start_engine

    engine = start_engine(ModelOptions().take(keywords), options, DraftOptions(spec_type=()), device_options)
    tokenizer = engine.model.tokenizer
    size = engine.plan.context
    tokens = tokenizer.encode(text, add_special=True, parse_special=False)
    if size < 5:
        raise RequestError(f"a chunk of {size} tokens is too short to score; raise --ctx-size")
    if len(tokens) < size:
        raise RequestError(f"{given.file}: {len(tokens)} tokens do not fill one chunk of {size}; lower --ctx-size")
    starts = range(0, len(tokens) - size + 1, size)
    if given.chunks > 0:
        starts = starts[: given.chunks]

    console = Console(stderr=True)
    scores = []
    for start in track(starts, "Scoring", console=console, transient=True, disable=not console.is_terminal):
        chunk = tokens[start : start + size]
        if tokenizer.adds_bos and tokenizer.bos_id is not None:
            chunk[0] = tokenizer.bos_id
        scores.append(surprisals(engine, chunk, size // 2 + 1))
    engine.close()
    losses = np.concatenate(scores)
    perplexity = np.exp(losses.mean())
    error = losses.std() / math.sqrt(len(losses) - 1)
    print(f"perplexity {perplexity:.4f} +/- {perplexity * error:.4f} over {len(losses)} tokens in {len(starts)} chunks")

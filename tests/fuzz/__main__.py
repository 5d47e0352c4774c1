"""Fuzzes for long, guided by coverage: `python -m tests.fuzz TARGET SECONDS [CORPUS]`, after `pip install atheris`.

It prints each kind of fault once, with its input, and goes on. A slow input, or one that takes much memory, ends it.
"""

import functools
import sys
import tempfile
import traceback
import warnings
from importlib.machinery import SourceFileLoader
from pathlib import Path

import atheris


class PlainLoaders:
    """An editable install wraps each module's loader, and through that wrapper atheris instruments nothing."""

    finders = tuple(sys.meta_path)

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != "jinfer":
            return None
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in self.finders)), None)
        if spec and str(spec.origin).endswith(".py"):
            spec.loader = SourceFileLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, PlainLoaders())
with atheris.instrument_imports(include=["jinfer"]):
    from jinfer.errors import JinferError
    from tests.fuzz import files, replies
    from tests.fuzz.choices import Choices


def main(name, seconds, *corpus):
    folder = tempfile.TemporaryDirectory()
    seen = set()
    target = {
        "header": lambda: functools.partial(files.header_bytes, folder=Path(folder.name)),
        "vocabulary": lambda: files.vocabulary,
        "model": lambda: functools.partial(files.model, families=files.families_in(Path(folder.name))),
        "reply": lambda: replies.reply,
        "grammar": lambda: replies.grammar,
    }[name]()
    warnings.simplefilter("error", RuntimeWarning)

    def attempt(data):
        try:
            target(Choices(data))
        except JinferError:
            pass
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            frames = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename
            ]
            kind = (type(error), frames[-1].filename, frames[-1].lineno)
            if kind not in seen:
                seen.add(kind)
                print(f"FAULT {error!r:.300} with {data.hex()}\n", *traceback.format_list(frames[-3:]), flush=True)

    limits = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=2048", "-len_control=0"]
    atheris.Setup(
        [sys.argv[0], *limits, f"-max_len={32 if name in ('model', 'vocabulary') else 256}", *corpus], attempt
    )
    atheris.Fuzz()


main(*sys.argv[1:])

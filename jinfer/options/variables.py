"""Checks the LLAMA_ARG_* variables that no option reads, so that none is ignored in silence."""

import difflib
import os
from collections.abc import Sequence

from jinfer.errors import RequestError
from jinfer.options.declare import OFF, PREFIX, OptionGroup

# In llama-server these change only the speed, the log, the web page, or features that are refused here.
_HARMLESS = {
    *("KV_OFFLOAD", "MOE_CACHE_CPU_SHARE", "MOE_CACHE_MIB"),
    *("MTMD_BATCH_MAX_TOKENS", "NO_HOST", "NUMA", "REPACK", "SPEC_DRAFT_BACKEND_SAMPLING"),
    *("THREADS_HTTP", "LOG_COLORS", "LOG_JSONL", "LOG_PREFIX", "LOG_TIMESTAMPS", "PERF", "SHOW_TIMINGS"),
    *("WEBUI", "UI_CONFIG", "UI_CONFIG_FILE", "MODELS_AUTOLOAD", "MODELS_MEMORY_MARGIN"),
}
# These turn on what jinfer lacks, so they may be off.
_SWITCHES = {"AGENT", "EMBEDDINGS", "ENDPOINT_PROPS", "RERANKING", "REUSE_PORT", "SKIP_CHAT_PARSING", "UI_MCP_PROXY"}
_ADVICE = {"API_KEY": "the key's variable is LLAMA_API_KEY"}


def harmless_variables() -> list[str]:
    """Returns the variables that are set, have no option, and cannot change a reply."""
    spellings = {f"{PREFIX}{negation}{name}" for name in _HARMLESS for negation in ("", "NO_")}
    return sorted(variable for variable in spellings if os.environ.get(variable))


def refuse_unknown_variables(groups: Sequence[type[OptionGroup]]) -> None:
    """Raises for a variable that is set, is read by none of the groups, and might change a reply."""
    known = {name for group in groups for option in group.options() for name in option.variables}
    harmless = harmless_variables()
    for variable, value in sorted(os.environ.items()):
        if variable in known or variable in harmless or not variable.startswith(PREFIX) or not value:
            continue
        name = variable.removeprefix(PREFIX)
        is_off = name.startswith("NO_") or value.lower() in OFF
        if not (is_off and name.removeprefix("NO_") in _SWITCHES):
            raise RequestError(f"{variable} is set, but is not supported; {_advice(name, known)}")


def _advice(name: str, known: set[str]) -> str:
    if name in _ADVICE:
        return _ADVICE[name]
    close = difflib.get_close_matches(name, [each.removeprefix(PREFIX) for each in known], n=1, cutoff=0.85)
    return f"did you mean {PREFIX}{close[0]}?" if close else "unset it"

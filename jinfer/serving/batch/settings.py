"""Lists the settings that a job's results depend on. Each result holds them, for a resumed job to compare."""

import hashlib
import json
from typing import Any

from jinfer.models.vision import Projector
from jinfer.options.declare import OptionGroup
from jinfer.settings import Settings
from jinfer.text.templates.template import read_template
from jinfer.weights.fingerprint import whole_fingerprint
from jinfer.weights.header import Header

VERSION = 1
_LONGEST_VALUE = 64  # characters; a longer value is recorded as its hash
_OF_THE_MODEL = {"rope_scaling", "rope_scale", "yarn_orig_ctx"}  # the fingerprint has those of --override-kv
_OF_THE_ENGINE = {"cache_type_k", "cache_type_v", "image_min_tokens", "image_max_tokens"}
_WITHOUT_EFFECT = {"cache_prompt", "cache_salt"}


def settings_of(settings: Settings, header: Header, projector: Projector | None) -> dict[str, Any]:
    """Gives the options that differ from their defaults. Files count by their content, so they may move."""
    options = settings.options
    sampling = settings.sampling_for(header)
    values = {"model": whole_fingerprint(header)}
    if projector:
        values["mmproj"] = whole_fingerprint(projector.header)
    values |= {name: value for name, value in _changed(options.model).items() if name in _OF_THE_MODEL}
    values |= {name: value for name, value in _changed(options.engine).items() if name in _OF_THE_ENGINE}
    values |= {name: value for name, value in _changed(sampling).items() if name not in _WITHOUT_EFFECT}
    values |= _changed(settings.chat)
    template = read_template(settings.chat)
    if template and settings.chat.chat_template_file:
        values["chat_template_file"] = _digest(template)
    return {"version": VERSION, **values}


def differences(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Describes each setting that is not the same."""
    return [
        f"{name} was {earlier.get(name, 'the default')!s:.80}, and is {now.get(name, 'the default')}"
        for name in sorted(earlier.keys() | now.keys())
        if earlier.get(name) != now.get(name)
    ]


def _changed(group: OptionGroup) -> dict[str, str]:
    changed = {}
    for option in group.options():
        value = getattr(group, option.name)
        if value != option.default:
            text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
            changed[option.name] = text if len(text) <= _LONGEST_VALUE and text.isprintable() else _digest(text)
    return changed


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]

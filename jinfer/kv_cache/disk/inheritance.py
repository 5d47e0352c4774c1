"""Gives what was saved in version 1 of the format, which knew no API keys, to one key. The files stay as they are."""

import dataclasses
from collections import defaultdict

from jinfer.kv_cache.disk.entries import Entry, Key
from jinfer.kv_cache.scopes import NO_OWNER, scoped


def inherited(entries: list[Entry], fingerprint: str, heir: str) -> list[Entry]:
    """Gives the entries, with the rows of version 1 in the places where the heir's prompts lead."""
    if heir == NO_OWNER:
        return entries
    following: dict[str, set[Key]] = defaultdict(set)
    for entry in entries:
        if entry.is_version_1:
            for key in entry.keys:
                following[key.start].add(key)
    moved: dict[Key, Key] = {}
    starts = [(fingerprint, fingerprint)]
    while starts:
        old_start, new_start = starts.pop()
        for key in following.pop(old_start, ()):
            tokens = tuple(scoped(key.tokens, heir)) if old_start == fingerprint else key.tokens
            moved[key] = Key(new_start, tokens)
            starts.append((key.end, moved[key].end))
    return [
        dataclasses.replace(entry, keys=[moved.get(key, key) for key in entry.keys]) if entry.is_version_1 else entry
        for entry in entries
    ]

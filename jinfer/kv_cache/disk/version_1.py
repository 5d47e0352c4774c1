"""Assigns what was saved in version 1 of the format, which knew no API keys, to one key. The files stay as they are."""

import dataclasses
from collections import defaultdict

from jinfer.kv_cache.disk.entries import Entry, RowKey
from jinfer.kv_cache.scopes import NO_OWNER, scoped


def rekey_version_1(entries: list[Entry], fingerprint: str, owner: str) -> list[Entry]:
    """Returns the entries, with the rows of version 1 under the keys that the owner's prompts have."""
    if owner == NO_OWNER:
        return entries
    children: dict[str, set[RowKey]] = defaultdict(set)
    for entry in entries:
        if entry.is_version_1:
            for key in entry.keys:
                children[key.parent_hash].add(key)
    new_keys: dict[RowKey, RowKey] = {}
    parents = [(fingerprint, fingerprint)]
    while parents:
        old_hash, new_hash = parents.pop()
        for key in children.pop(old_hash, ()):
            tokens = tuple(scoped(key.tokens, owner)) if old_hash == fingerprint else key.tokens
            new_keys[key] = RowKey(new_hash, tokens)
            parents.append((key.hash, new_keys[key].hash))

    def rekey(entry: Entry) -> Entry:
        return dataclasses.replace(entry, keys=[new_keys.get(key, key) for key in entry.keys])

    return [rekey(entry) if entry.is_version_1 else entry for entry in entries]

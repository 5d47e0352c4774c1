"""llama-server's routes that load or unload the model, and save, restore or erase a slot. Each blocks until done."""

import re

from jinfer.errors import RequestError
from jinfer.frontend.input_processor import InputProcessor
from jinfer.serving.protocols.errors import StatusError
from jinfer.serving.protocols.fields import Fields, Json
from jinfer.serving.service import Service


def unload(service: Service, input_processor: InputProcessor, body: Fields) -> Json:
    body.get("model", str)
    service.unload(input_processor.engine)
    return {"success": True}


def load(service: Service, input_processor: InputProcessor, body: Fields) -> Json:
    body.get("model", str)
    service.load(input_processor.engine)
    return {"success": True}


def slot_action(service: Service, name: str, action: str, input_processor: InputProcessor, body: Fields) -> Json:
    conversations = input_processor.engine.conversations
    if not conversations.is_saving:
        raise StatusError(501, "slot actions need the flag --slot-save-path")
    if not re.fullmatch(r"-?[0-9]{1,9}", name):
        raise RequestError(f"a slot's id is a whole number, not {name!r:.80}")
    Fields({"action": action or None}).one_of("action", "save", "restore", "erase")
    slot = int(name)
    if action == "erase":
        return {"id_slot": slot, "n_erased": conversations.erase(slot, input_processor.owner).tokens}
    filename = body.require("filename", str)
    if action == "save":
        result = conversations.save(slot, filename, input_processor.owner)
        counts = {"n_saved": result.tokens, "n_written": result.bytes}
    else:
        result = conversations.restore(slot, filename, input_processor.owner)
        counts = {"n_restored": result.tokens, "n_read": result.bytes}
        service.is_unloaded = False  # a restore wakes the model
    return {"id_slot": slot, "filename": filename, **counts, "timings": {f"{action}_ms": 1000 * result.seconds}}

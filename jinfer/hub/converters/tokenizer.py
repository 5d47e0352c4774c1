"""Translates a checkpoint's tokenizer and chat templates into GGUF's keys."""

import re
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from jinfer.hub.checkpoint import HFConfig, reading

Step = dict[str, Any]

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# The name in GGUF of each pre-tokenizer, by its steps as `_describe` spells them.
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    (_CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _SPACES, "bytes"): "qwen2",
    (_CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _SPACES, "bytes"): "qwen35",
    (_CONTRACTIONS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + _SPACES, "bytes"): "llama-bpe",
    ("digits", "words and bytes"): "smollm",
    ("words and bytes",): "gpt-2",
}
_PREPEND = {"type": "Prepend", "prepend": "▁"}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def add_tokenizer(writer: GGUFWriter, config: HFConfig, size: int) -> None:
    """Writes the tokenizer that lies beside `config`, padded to the embedding's `size` rows."""
    folder = config.path.parent
    tokenizer = HFConfig.read(folder / "tokenizer.json")
    settings = HFConfig.read(folder / "tokenizer_config.json", optional=True)
    with reading(tokenizer.path):
        model = tokenizer.get("model", dict)
        kind = model.get("type", "BPE" if "merges" in model else None)
        if kind != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
            raise tokenizer.error(f"this {kind} tokenizer is not supported, only byte-level and SentencePiece BPE")
        tokens, types = _tokens(tokenizer, size)
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        normalizer = _steps(tokenizer, "normalizer")
        pre_tokenizer = _steps(tokenizer, "pre_tokenizer")
        if model.get("byte_fallback") and not any(step["type"] == "ByteLevel" for step in pre_tokenizer):
            _add_sentencepiece(writer, tokenizer, normalizer + pre_tokenizer, tokens, merges)
        else:
            _add_byte_level(writer, tokenizer, normalizer, pre_tokenizer, merges)
        writer.add_vocab_size(size)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        _add_special_ids(writer, config, tokenizer, settings, {token: id for id, token in enumerate(tokens)})
    _add_templates(writer, settings)


def _tokens(tokenizer: HFConfig, size: int) -> tuple[list[str], list[TokenType]]:
    """Returns the text and the type of each of `size` token ids."""
    model = tokenizer.values["model"]
    entries = {id: (text, TokenType.NORMAL) for text, id in model["vocab"].items()}
    for added in tokenizer.get("added_tokens", list, []):
        # Qwen leaves markers such as <|fim_pad|> unflagged, and published GGUF files hold them as control tokens.
        control = added.get("special") or re.fullmatch(r"<\|.*\|>", added["content"])
        entries[added["id"]] = added["content"], TokenType.CONTROL if control else TokenType.USER_DEFINED
    if min(entries) < 0 or max(entries) >= size:
        raise tokenizer.error(f"its ids run from {min(entries)} to {max(entries)}, but the embedding has {size} rows")
    for id, (text, _) in entries.items():
        if text == model.get("unk_token"):
            entries[id] = text, TokenType.UNKNOWN
        elif re.fullmatch("<0x[0-9A-F]{2}>", text) and model.get("byte_fallback"):
            entries[id] = text, TokenType.BYTE
    padded = [entries.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(size)]
    return [text for text, _ in padded], [kind for _, kind in padded]


def _steps(tokenizer: HFConfig, stage: str) -> list[Step]:
    """Returns the steps of one stage of the tokenizer's pipeline, with nested sequences flattened."""

    def flatten(step: Step) -> list[Step]:
        if step["type"] != "Sequence":
            return [step]
        children = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
        return [leaf for child in children for leaf in flatten(child)]

    return flatten(tokenizer.values[stage]) if tokenizer.values.get(stage) else []


def _describe(step: Step) -> str:
    match step:
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"} if not step.get("invert"):
            return pattern
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words and bytes" if step.get("use_regex", True) else "bytes"
    return ""


def _add_byte_level(
    writer: GGUFWriter, tokenizer: HFConfig, normalizer: list[Step], pre_tokenizer: list[Step], merges: list[str]
) -> None:
    name = _PRE_TOKENIZERS.get(tuple(map(_describe, pre_tokenizer)))
    if name is None:
        raise tokenizer.error(f"its pre-tokenizer is not supported; known: {', '.join(_PRE_TOKENIZERS.values())}")
    if tokenizer.values["model"].get("ignore_merges") and name != "llama-bpe":
        raise tokenizer.error(f"ignore_merges is not supported with the {name} pre-tokenizer")
    others = [step["type"] for step in normalizer if step["type"] != "NFC"]
    if others:
        raise tokenizer.error(f"the normalizer {others[0]} is not supported, only NFC")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges(merges)
    writer.add_bool("tokenizer.ggml.normalizer.nfc", bool(normalizer))


def _add_sentencepiece(
    writer: GGUFWriter, tokenizer: HFConfig, steps: list[Step], tokens: list[str], merges: list[str]
) -> None:
    match steps:
        case [{"type": "Metaspace", "replacement": "▁", "split": False} as step]:
            writer.add_add_space_prefix(step.get("prepend_scheme") != "never")
        case _ if steps in ([_PREPEND, _REPLACE], [_REPLACE]):
            writer.add_add_space_prefix(_PREPEND in steps)
        case _:
            raise tokenizer.error("its normalizer and pre-tokenizer are not SentencePiece's, and are not supported")
    # The best score merges first, so a token scores by the earliest merge that makes it.
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])


def _add_special_ids(
    writer: GGUFWriter, config: HFConfig, tokenizer: HFConfig, settings: HFConfig, ids: dict[str, int]
) -> None:
    names = HFConfig.read(config.path.with_name("special_tokens_map.json"), optional=True)
    generation = HFConfig.read(config.path.with_name("generation_config.json"), optional=True)

    def candidates(role: str) -> list[int]:
        """Returns the ids that the files give the role, the most trusted first."""
        found: list[Any] = []
        for file in (settings, names):
            token = file.values.get(f"{role}_token")
            text = token.get("content", "") if isinstance(token, dict) else token or ""
            found.append(ids.get(text))
        for file in (generation, config):
            value = file.values.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        return list(dict.fromkeys(id for id in found if isinstance(id, int) and 0 <= id < len(ids)))

    starts = candidates("bos")
    ends = candidates("eos")
    add_bos = settings.get("add_bos_token", bool, False)
    add_eos = settings.get("add_eos_token", bool, False)
    for step in _steps(tokenizer, "post_processor"):
        if step["type"] == "TemplateProcessing":
            pieces = [piece.get("SpecialToken", {}).get("id") for piece in step["single"]]
            text_index = pieces.index(None)
            before = pieces[:text_index]
            after = pieces[text_index + 1 :]
            if len(before) > 1 or len(after) > 1:
                raise tokenizer.error("it puts several tokens before or after each text, which GGUF cannot express")
            add_bos = bool(before)
            add_eos = bool(after)
            starts = [ids[token] for token in before] + starts
            ends = list(dict.fromkeys([ids[token] for token in after] + ends))
    writer.add_add_bos_token(add_bos and bool(starts))
    writer.add_add_eos_token(add_eos and bool(ends))
    # GGUF has one EOS id, but its EOT and EOM ids end a reply as well.
    special_ids = [
        *zip(["bos"], starts, strict=False),
        *zip(["eos", "eot", "eom"], ends, strict=False),
        *zip(["unknown"], candidates("unk"), strict=False),
        *zip(["padding"], candidates("pad"), strict=False),
    ]
    for role, id in special_ids:
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", id)


def _add_templates(writer: GGUFWriter, settings: HFConfig) -> None:
    folder = settings.path.parent
    files: dict[str, Path] = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    templates = []
    for name, path in files.items():
        with reading(path):
            templates.append({"name": name, "template": path.read_text("utf-8-sig")})
    # A processor's template knows of images, which the tokenizer's may not.
    others = [HFConfig.read(folder / name, optional=True) for name in ("chat_template.json", "processor_config.json")]
    holder = next((file for file in others if file.values.get("chat_template")), settings)
    with reading(holder.path):
        found = templates or holder.values.get("chat_template")
        if found:
            writer.add_chat_template(found)

"""A made-up vocabulary with the size and the special ids of Qwen3.5's."""

from itertools import count, islice, product
from string import ascii_lowercase

from gguf import GGUFWriter, TokenType

SIZE = 248_320
END_OF_TEXT = 248_044
IM_END = 248_046
_MARKERS = """<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|>
    <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>
    <tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|>
    <tool_response> </tool_response> <think> </think>"""
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' + (turn.content or '') }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)


def add_vocabulary(writer: GGUFWriter) -> None:
    """The bytes, then runs of letters with or without a space before them, shortest first, then the markers."""
    stand_ins = count(256)
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    tokens = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
    runs = (run for length in count(1) for run in product(tokens[32] + ascii_lowercase, *[ascii_lowercase] * length))
    words = list(map("".join, islice(runs, END_OF_TEXT - 256)))
    markers = _MARKERS.split()
    types = [TokenType.NORMAL] * END_OF_TEXT
    types += [TokenType.CONTROL if marker.startswith("<|") else TokenType.USER_DEFINED for marker in markers]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens + words + markers + [f"[PAD{id}]" for id in range(len(types), SIZE)])
    writer.add_token_types(types + [TokenType.UNUSED] * (SIZE - len(types)))
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_eos_token_id(IM_END)
    writer.add_pad_token_id(END_OF_TEXT)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_TEMPLATE)

"""Every flag that llama-server's users have in their start scripts."""

import logging
from pathlib import Path

import pytest

from jinfer.cli import serve
from jinfer.cli.flags import Parser
from jinfer.cli.launch import Launcher
from jinfer.errors import RequestError
from jinfer.options.drafts import DraftOptions

# Spellings | a value | the variable after LLAMA_ARG_ | the option and what it becomes, or words of the refusal.
TABLE = """\
-m --model | a.gguf | MODEL | model='a.gguf'
-a --alias | a,b | ALIAS | alias=('a', 'b')
-hf --hf-repo | a/b:Q4 | HF_REPO | hf_repo='a/b:Q4'
-hff --hf-file | x/a.gguf | HF_FILE | hf_file='x/a.gguf'
-hff | Q4_0 | HF_FILE | must be the name of a .gguf file
--tags | a,b | TAGS | tags=('a', 'b')
--chat-template | chatml | CHAT_TEMPLATE | chat_template='chatml'
--chat-template | llama3 | CHAT_TEMPLATE | chatml is the only built-in template
--reverse-prompt | User: | | stop=('User:',)
-cb --cont-batching | | CONT_BATCHING | cont_batching=True
-bs --backend-sampling | | BACKEND_SAMPLING | backend_sampling=True
--swa-full | | SWA_FULL | swa_full=True
--cache-idle-slots | | CACHE_IDLE_SLOTS | cache_idle_slots=True
--spec-draft-n-ubatch | 8 | SPEC_DRAFT_N_UBATCH | spec_draft_n_ubatch=8
--offline | | OFFLINE | offline=True
--host | ::1,a.sock | HOST | host=('::1', 'a.sock')
--port | 9931 | PORT | port=9931
--api-key | a,b | | api_key=('a', 'b')
--api-key-file | keys | API_KEY_FILE | api_key_file='keys'
-c --ctx-size --ctx_size | 0 | CTX_SIZE | ctx_size=0
--override-kv | a.b=int:1,c.d=bool:false | | override_kv=(('a.b', 1), ('c.d', False))
-np --parallel | 2 | N_PARALLEL | parallel=2
-kvu --kv-unified | | KV_UNIFIED | kv_unified=True
-no-kvu --no-kv-unified | | | kv_unified=False
-b --batch-size | 4096 | BATCH | batch_size=4096
-ub --ubatch-size | 1024 | UBATCH | ubatch_size=1024
-n --predict --n-predict | -1 | N_PREDICT | max_tokens=-1
-t --threads | 46 | THREADS | threads=46
-tb --threads-batch | 8 | | threads_batch=8
-fa --flash-attn | off | FLASH_ATTN | flash_attn=False
-fa --flash-attn | | | flash_attn=True
-fa --flash-attn | -1 | FLASH_ATTN | flash_attn=None
-ctk --cache-type-k | q8_0 | CACHE_TYPE_K | cache_type_k='q8_0'
-ctv --cache-type-v | bf16 | CACHE_TYPE_V | cache_type_v='bf16'
-ctk -ctv | iq4_nl | CACHE_TYPE_V | q4_0
-dev --device | CUDA0,CUDA1 | DEVICE | device=('CUDA0', 'CUDA1')
--list-devices | | | list_devices=True
-ngl --gpu-layers --n-gpu-layers | 999 | N_GPU_LAYERS | n_gpu_layers=999
-ngl | all | N_GPU_LAYERS | n_gpu_layers=16777216
-ngl | auto | N_GPU_LAYERS | n_gpu_layers=None
-ngl | some | N_GPU_LAYERS | must be a count, auto or all
-sm --split-mode | tensor | SPLIT_MODE | split_mode='tensor'
-sm | row | SPLIT_MODE | split_mode='tensor'
-ts --tensor-split | 3,1 | TENSOR_SPLIT | tensor_split=(3.0, 1.0)
-ts | 1,nan | TENSOR_SPLIT | must be a comma-separated list of ratios
-mg --main-gpu | 1 | MAIN_GPU | main_gpu=1
-mg | 01:00.0 | MAIN_GPU | main_gpu='01:00.0'
-cmoe --cpu-moe | | CPU_MOE | cpu_moe=True
-ncmoe --n-cpu-moe | 9 | N_CPU_MOE | n_cpu_moe=9
-ot --override-tensor | exps=CPU | OVERRIDE_TENSOR | override_tensor=('exps=CPU',)
-ot | (exps=CPU | OVERRIDE_TENSOR | list of REGEX=DEVICE
-ot | exps | OVERRIDE_TENSOR | list of REGEX=DEVICE
-fit --fit | off | FIT | fit=False
-fitt --fit-target | 0 | FIT_TARGET | fit_target=0
-fitt | 512,256 | FIT_TARGET | fit_target=(512, 256)
-fitc --fit-ctx | 99 | FIT_CTX | fit_ctx=99
-lm --load-mode | mmap+mlock | LOAD_MODE | load_mode='mmap+mlock'
--no-mmap | | | mmap=False
--mlock | | | mlock=True
-lzm --lazy-mode | off | LAZY_MODE | lazy_mode=False
-lzm | on | LAZY_MODE | lazy_mode=True
-mm --mmproj | p.gguf | MMPROJ | mmproj='p.gguf'
--no-mmproj | | MMPROJ_AUTO | mmproj_auto=False
--no-mmproj-offload | | MMPROJ_OFFLOAD | mmproj_offload=False
--image-min-tokens | 64 | IMAGE_MIN_TOKENS | image_min_tokens=64
--image-max-tokens | 64 | IMAGE_MAX_TOKENS | image_max_tokens=64
--image-min-tokens --image-max-tokens | -1 | | image_max_tokens=None
--spec-type | none | SPEC_TYPE | spec_type=()
--spec-type | ngram-map-k4v,draft-mtp | SPEC_TYPE | spec_type=('ngram-map-k4v', 'draft-mtp')
--spec-type | draft-eagle3 | SPEC_TYPE | no draft-eagle3 drafter
--spec-type | ngram-mod,mtp | SPEC_TYPE | list from draft-mtp, draft-simple, draft-dflash, draft-dflash2, ngram-simple
--spec-default | | | spec_default=True
--spec-draft-n-max | 3 | SPEC_DRAFT_N_MAX | spec_draft_n_max=3
--spec-draft-n-max | 64 | SPEC_DRAFT_N_MAX | spec_draft_n_max=63
--spec-draft-n-max | -1 | SPEC_DRAFT_N_MAX | must be a count of tokens
--spec-draft-n-min | 2 | SPEC_DRAFT_N_MIN | spec_draft_n_min=2
--spec-draft-p-min --draft-p-min | 0.5 | SPEC_DRAFT_P_MIN | spec_draft_p_min=0.5
--spec-draft-sampling | probabilistic | | spec_draft_sampling='probabilistic'
--draft-max --draft --draft-n --draft-min --draft-n-min | 3 | | replaced it with --spec-draft-n-m
-md --spec-draft-model --model-draft | d.gguf | SPEC_DRAFT_MODEL | spec_draft_model='d.gguf'
-hfd -hfrd --spec-draft-hf --hf-repo-draft | a/b:Q4 | SPEC_DRAFT_HF_REPO | spec_draft_model='a/b:Q4'
-devd --spec-draft-device | CUDA0 | | spec_draft_device=('CUDA0',)
-ngld --spec-draft-ngl | 99 | N_GPU_LAYERS_DRAFT | spec_draft_ngl=99
--spec-ngram-map-k4v-size-n --spec-ngram-map-k-size-n --spec-ngram-simple-size-n | 8 | | spec_ngram_size_n=8
--spec-ngram-map-k4v-size-m --spec-ngram-map-k-size-m --spec-ngram-simple-size-m | 8 | | spec_ngram_size_m=8
--spec-ngram-map-k4v-min-hits --spec-ngram-map-k-min-hits --spec-ngram-simple-min-hits | 2 | | spec_ngram_min_hits=2
--spec-ngram-mod-n-match | 24 | | spec_ngram_size_n=24
--spec-ngram-mod-n-min | 48 | | spec_ngram_n_min=48
--spec-ngram-mod-n-max | 64 | | spec_ngram_size_m=63
--no-cache-prompt | | CACHE_PROMPT | cache_prompt=False
--cache-reuse | 256 | CACHE_REUSE | cache_reuse=256
-ctxcp --ctx-checkpoints | 8 | CTX_CHECKPOINTS | ctx_checkpoints=8
-cms --checkpoint-min-step | 256 | CHECKPOINT_MIN_SPACING_NT | checkpoint_min_step=256
-cram --cache-ram | -1 | CACHE_RAM | cache_ram=-1
-sps --slot-prompt-similarity | 0.5 | | slot_prompt_similarity=0.5
--context-shift | | CONTEXT_SHIFT | raise -c
--no-context-shift | | CONTEXT_SHIFT | context_shift=False
--jinja | | JINJA | jinja=True
--chat-template-file | t.jinja | CHAT_TEMPLATE_FILE | chat_template_file='t.jinja'
--chat-template-kwargs | {"a":1} | CHAT_TEMPLATE_KWARGS | chat_template_kwargs={'a': 1}
-rea --reasoning | off | REASONING | reasoning=False
--reasoning-effort | low | REASONING_EFFORT | reasoning_effort='low'
--reasoning-format | none | THINK | reasoning_format='none'
--reasoning-budget | 0 | THINK_BUDGET | reasoning_budget=0
--reasoning-budget-message | Enough | THINK_BUDGET_MESSAGE | reasoning_budget_message='Enough'
--no-reasoning-preserve | | REASONING_PRESERVE | reasoning_preserve=False
--sleep-idle-seconds | -1 | | sleep_idle_seconds=-1
--sleep-idle-seconds | 60 | | sleep_idle_seconds=60.0
--slot-save-path | slots | SLOT_SAVE_PATH | slot_save_path='slots'
--metrics | | ENDPOINT_METRICS | metrics=True
--no-slots | | ENDPOINT_SLOTS | slots=False
--no-webui --no-ui | | UI | ui=False
-to --timeout | 60 | TIMEOUT | timeout=60
--sse-ping-interval | -1 | SSE_PING_INTERVAL | sse_ping_interval=-1
--models-dir | models | MODELS_DIR | no router mode
--models-preset | m.ini | MODELS_PRESET | no router mode
--models-max | 4 | MODELS_MAX | no router mode
-lv | 4 | LOG_VERBOSITY | log_verbosity=4
-v | | | verbose=True
--log-file | log | LOG_FILE | log_file='log'
--no-warmup | | | warmup=False
--version | | | version=True"""
ROWS = [[cell.strip() for cell in row.split("|")] for row in TABLE.splitlines()]
PARSER = Parser("serve", "", serve.GROUPS)
PAGE = (Path(__file__).parents[2] / "docs/options.md").read_text()


def outcome(*arguments):
    try:
        keywords = PARSER.keywords(arguments)
        groups = [group().take(keywords) for group in serve.GROUPS]
    except RequestError as error:
        return str(error)
    assert not keywords
    return [f"{name}={value!r}" for group in groups for name, value in vars(group).items()]


@pytest.mark.parametrize(("flags", "value", "variable", "expected"), ROWS, ids=[" ".join(row[:2]) for row in ROWS])
def test_a_flag_sets_its_option_or_is_refused_with_the_reason(monkeypatch, flags, value, variable, expected):
    for flag in flags.split():
        assert expected in outcome(flag, *value.split(), "--temp", "0")
    assert f"`{flags.split()[0]}`" in PAGE or flags == "--no-context-shift"
    if variable:
        monkeypatch.setenv(f"LLAMA_ARG_{variable}", value or ("0" if flags.startswith("--no-") else "1"))
        assert expected in outcome() and f"`LLAMA_ARG_{variable}`" in PAGE


def test_defaults_can_be_spelled_out(monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_ENDPOINT_METRICS", "1")
    flags = "--no-metrics --slots --cache-prompt -np -1 -t -1 -s -1 -ngl -1 -fa auto -fit -lm auto -lzm auto -rea auto"
    found = outcome(*flags.split(), "--api-key", "a", "--api-key", "b,c")
    assert {"metrics=False", "slots=True", "parallel=4", "fit=True", "api_key=('a', 'b', 'c')"} <= set(found)


@pytest.mark.parametrize(
    ("flags", "uses_ngrams"),
    [
        ("", True),
        ("--spec-type none", False),
        ("--spec-type draft-mtp", False),
        ("--spec-type draft-mtp --spec-default", True),
        ("--spec-type ngram-cache --spec-type draft-mtp", True),
    ],
)
def test_named_drafters_replace_the_n_grams(flags, uses_ngrams):
    assert DraftOptions().take(PARSER.keywords(flags.split())).uses_ngrams == uses_ngrams


def test_flags_with_nothing_to_do_are_noted(caplog):
    with caplog.at_level(logging.INFO, "jinfer"):
        Launcher(PARSER.keywords(["-fa", "--jinja", "--cache-reuse", "256", "-sps", "0.5", "--no-webui"]))
    assert len(caplog.messages) == 5 and all("has no effect: " in message for message in caplog.messages)


def test_questions_are_answered_without_a_model(capsys):
    serve.run(["--version", "--list-devices"])
    version, *_, last = capsys.readouterr().out.splitlines()
    assert version.startswith("jinfer 0.") and last.startswith("  CPU: ")


@pytest.mark.parametrize(("source", "cause"), [("\n", "is empty"), ("a\n{% if", "is broken at line 2")])
def test_a_template_that_cannot_work_stops_the_start(tmp_path, source, cause):
    path = tmp_path / "mine.jinja"
    path.write_text(source)
    with pytest.raises(RequestError, match=f"mine.jinja: the chat template {cause}"):
        Launcher({"chat_template_file": path})


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("API_KEY", "a", "the key's variable is LLAMA_API_KEY"),
        ("API_PREFIX", "0", "LLAMA_ARG_API_PREFIX is set, but is not supported"),
        ("NO_PREFILL_ASSISTANT", "1", "LLAMA_ARG_NO_PREFILL_ASSISTANT is set"),
        ("EMBEDDINGS", "1", "LLAMA_ARG_EMBEDDINGS is set"),
        ("CTXSIZE", "9", "did you mean LLAMA_ARG_CTX_SIZE?"),
        ("DRAFT_MAX", "9", "replaced it with --spec-draft-n-max"),
        ("NO_MMAP", "1", "mmap=False"),
        ("NO_CACHE_PROMPT", "", "cache_prompt=False"),
        ("EMBEDDINGS", "false", "mmap=True"),
        ("API_PREFIX", "", "mmap=True"),
    ],
)
def test_no_variable_is_ignored_in_silence(monkeypatch, name, value, expected):
    monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    assert expected in outcome()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-m a.gguf --chat-template-file t", {"model": "a.gguf", "chat_template_file": "t"}),
        ("-hf c/d", {"hf_repo": "c/d", "hf_file": "b.gguf", "chat_template": "chatml"}),
    ],
)
def test_a_flag_overrides_the_variables_of_its_rivals(monkeypatch, flags, expected):
    for name, value in {"HF_REPO": "a/b", "HF_FILE": "b.gguf", "CHAT_TEMPLATE": "chatml"}.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    assert PARSER.keywords(flags.split()) == expected


def test_a_template_given_as_text_is_checked_too():
    with pytest.raises(RequestError, match="is broken at line 1"):
        Launcher({"chat_template": "{% if"})
    with pytest.raises(RequestError, match="not both"):
        Launcher({"chat_template": "chatml", "chat_template_file": "mine.jinja"})


def test_a_variable_that_cannot_change_a_reply_is_noted(monkeypatch, caplog):
    monkeypatch.setenv("LLAMA_ARG_THREADS_HTTP", "4")
    with caplog.at_level(logging.INFO, "jinfer"):
        Launcher(PARSER.keywords([]))
    assert caplog.messages == ["LLAMA_ARG_THREADS_HTTP has no effect"]

"""No conversation runs past the length that the model was trained on, unless the user extends it."""

import numpy as np
import pytest

import jinfer
from jinfer.loading import find_header
from jinfer.models.layers.rope import longest_context
from jinfer.options.model import ModelOptions


def options_for(path, **keywords):
    return ModelOptions().take({"model": path, **keywords})


@pytest.mark.parametrize(
    ("name", "keywords", "longest"),
    [
        ("qwen3", {}, 512),
        ("qwen3", {"rope_scaling": "yarn", "rope_scale": 4}, 2048),
        ("qwen3", {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 256}, 1024),
        ("qwen3", {"rope_scale": 2}, 1024),
        ("qwen3", {"rope_scale": 0.5}, 512),
        ("qwen3-yarn", {}, 512),
        ("qwen3-linear", {}, 2048),
        ("qwen3-linear", {"rope_scaling": "none"}, 512),
        ("qwen3", {"override_kv": "qwen3.context_length=int:700"}, 700),
        ("qwen3", {"override_kv": {"qwen3.context_length": 100}}, 100),
    ],
)
def test_the_limit(tiny_file, name, keywords, longest):
    options = options_for(tiny_file(name), **keywords)
    assert longest_context(find_header(options), options) == longest


def test_a_larger_kv_cache_lengthens_no_conversation(tiny_file):
    with jinfer.LLM(tiny_file("qwen3", "q8_0"), ctx_size=2048, threads=1, spec_type="none") as llm:
        assert llm.plan.context == 2048
        with pytest.raises(jinfer.RequestError, match=r"\(512 tokens.*--override-kv qwen3.context_length=int:N"):
            llm.generate([1] * 512)
        reply = llm.generate([1] * 500, ignore_eos=True)
        assert (reply.usage.completion_tokens, reply.finish_reason) == (12, "length")


def test_overrides_are_spelled_as_in_llama_server(tiny_file):
    texts = ["general.name=str:a,b=c,qwen3.rope.freq_base=float:50", "tokenizer.ggml.add_bos_token=bool:true"]
    options = options_for(tiny_file("qwen3"), override_kv=texts)
    wanted = {"general.name": "a,b=c", "qwen3.rope.freq_base": 50.0, "tokenizer.ggml.add_bos_token": True}
    assert {key: find_header(options).metadata[key] for key in wanted} == wanted
    for text in ("a", "a=7", "a=int:x", "a=bool:yes", "a=list:1", "=int:1"):
        with pytest.raises(jinfer.RequestError, match="KEY=TYPE:VALUE"):
            options_for("any", override_kv=text)
    with pytest.raises(jinfer.ModelError, match="its architecture is 'qwen3'"):
        jinfer.load(tiny_file("qwen3"), override_kv="llama.context_length=int:9")


def test_a_raised_length_leaves_yarn_as_it_was_and_other_overrides_act(tiny_file):
    def frequencies(**overrides):
        model = jinfer.load(tiny_file("qwen3"), rope_scaling="yarn", rope_scale=4, override_kv=overrides)
        return np.asarray(model.params.ropes[0].frequencies).tolist()

    assert (
        frequencies(**{"qwen3.context_length": 1 << 20}) == frequencies() != frequencies(**{"qwen3.rope.freq_base": 50})
    )

import pytest

from jinfer.hub.names import choose, is_safe, split_name, variants

FILES = [
    "README.md",
    "mmproj-F16.gguf",
    "imatrix_unsloth.gguf",
    "mtp-Q4_K_M.gguf",
    "mtp-Qwen3-8B-Q4_0.gguf",
    "Qwen3-8B-BF16.gguf",
    "Qwen3-8B-IQ4_XS.gguf",
    "Qwen3-8B-Q2_K.gguf",
    "Qwen3-8B-Q2_K_L.gguf",
    "Qwen3-8B-Q4_K_M.gguf",
    "Qwen3-8B-Q6_K_XL.gguf",
    "Qwen3-8B-UD-Q6_K_XL.gguf",
    "Qwen3-8B-UD-Q4_K_XL.gguf",
    "qwen3_8b_q5_0_imatrix.gguf",
    "Q8_0/model-00002-of-00002.gguf",
    "Q8_0/model-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("quant", "parts"),
    [
        (None, ["Qwen3-8B-Q4_K_M.gguf"]),
        ("q2_k", ["Qwen3-8B-Q2_K.gguf"]),
        ("Q2_K_L", ["Qwen3-8B-Q2_K_L.gguf"]),
        ("bf16", ["Qwen3-8B-BF16.gguf"]),
        ("Q4_K_XL", ["Qwen3-8B-UD-Q4_K_XL.gguf"]),
        ("Q6_K_XL", ["Qwen3-8B-Q6_K_XL.gguf"]),
        ("ud-q6_k_xl", ["Qwen3-8B-UD-Q6_K_XL.gguf"]),
        ("Q5_0", ["qwen3_8b_q5_0_imatrix.gguf"]),
        ("Q8_0", ["Q8_0/model-00001-of-00002.gguf", "Q8_0/model-00002-of-00002.gguf"]),
        ("Qwen3-8B-IQ4_XS.gguf", ["Qwen3-8B-IQ4_XS.gguf"]),
        ("mtp-Qwen3-8B-Q4_0.gguf", ["mtp-Qwen3-8B-Q4_0.gguf"]),
    ],
)
def test_a_label_picks_its_files(quant, parts):
    assert list(choose(variants(FILES), quant).parts) == parts


@pytest.mark.parametrize("quant", ["Q4_K", "F16", "Q4_0", "Q4_XS", "UD-Q4_K_M", "imatrix_unsloth"])
def test_part_of_a_label_picks_nothing(quant):
    assert choose(variants(FILES), quant) is None


@pytest.mark.parametrize(
    ("files", "default"),
    [
        (["m-F16.gguf", "m-IQ1_S.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf"),
        (["imatrix.gguf", "mmproj.gguf", "mtp-m.gguf", "the-whole-model.gguf"], "the-whole-model.gguf"),
        (["mtp-m-F16.gguf", "mtp-m-Q8_0.gguf"], "mtp-m-Q8_0.gguf"),
    ],
)
def test_the_default_without_q4_k_m(files, default):
    assert choose(variants(files), None).parts == (default,)


@pytest.mark.parametrize("name", ["model", "a/b/c", "../b", "a/..", "/a", "./a", "a/b:", "a/b:c/d", "a b/c"])
def test_not_a_name_on_the_hub(name):
    assert split_name(name) is None


@pytest.mark.parametrize("name", ["../a", "a/../../b", "/a", "a//b", "a\\b", ".a.part", "a\0", ""])
def test_unsafe_file_names(name):
    assert not is_safe(name)

import math
import re

import gguf
import numpy as np
import pytest

from benchmarks import synthetic
from benchmarks.synthetic_mixes import DENSE
from benchmarks.synthetic_weights import POOL, random_tensor
from jinfer.hub.weights import Weight
from jinfer.weights.formats import BY_NAME
from tests.hub.support import refusal

TYPES = sorted({"Q5_1", *(type for rules in DENSE.values() for shares in rules.values() for type in shares)})


def tensors_of(*args):
    return synthetic.describe(*args)[1]


def size(tensors):
    return sum(BY_NAME[type].size(math.prod(weight.shape)) for weight, type in tensors)


def values_of(weight, type):
    data = np.concatenate(list(random_tensor(weight, type, 0, tied=False)))
    return gguf.dequantize(data, gguf.GGMLQuantizationType[type]).reshape(weight.shape)


@pytest.mark.parametrize(("shape", "count", "with_mtp"), [("27B", 851, 866), ("35B-A3B", 733, 753)])
def test_the_tensors_are_as_many_as_in_published_files(shape, count, with_mtp):
    without_mtp, whole = ([(w.name, type) for w, type in tensors_of(shape, "Q4", None, mtp)] for mtp in (False, True))
    assert (len(without_mtp), len(whole)) == (count, with_mtp)
    assert whole[:count] == without_mtp


@pytest.mark.parametrize(("mix", "published"), [("Q4", 17.56e9), ("Q6", 25.30e9), ("IQ3", 10.93e9)])
def test_the_27b_has_the_size_of_published_files(mix, published):
    # Those also hold an MTP block, which is 1.5% of the weights.
    assert size(tensors_of("27B", mix)) == pytest.approx(0.985 * published, rel=0.03)


def test_flash_next_has_the_tensors_and_the_size_of_its_published_file():
    tensors = tensors_of("Flash-Next", "Q4")
    assert len(tensors) == 1224 and size(tensors) == pytest.approx(111.3e9, rel=0.01)


@pytest.mark.parametrize("shape", ["0.8B", "27B", "35B-A3B"])
@pytest.mark.parametrize("mix", DENSE)
def test_a_cut_keeps_the_bytes_per_layer(shape, mix):
    whole, cut = (size(t for t in tensors_of(shape, mix, layers) if "blk" in t[0].name) for layers in (None, 8))
    assert cut / 8 == pytest.approx(whole / synthetic.SHAPES[shape]["num_hidden_layers"], rel=0.03)


@pytest.mark.parametrize("shape", ["27B", "35B-A3B"])
def test_a_cut_of_the_iq3_mix_keeps_every_type(shape):
    assert {type for _, type in tensors_of(shape, "IQ3", 8)} == {"F32", *DENSE["IQ3"][""]}


@pytest.mark.parametrize("type", TYPES)
def test_a_matrix_is_centred_and_keeps_the_size_of_its_input(type):
    values = values_of(Weight("blk.0.ffn_up.weight", "", (512, 1024)), type) * math.sqrt(1024)
    assert abs(values.mean()) < 0.02
    assert values.reshape(-1, 16).mean(axis=1).std() < 0.35  # 0.25 if independent; Q3_K is lopsided
    assert values.std() == pytest.approx(1, rel=0.1)


def test_no_row_repeats_although_the_blocks_do():
    values = values_of(Weight("output.weight", "", (POOL + 2, 64)), "Q8_0")
    assert len(np.unique(values, axis=0)) == len(values)
    assert len(np.unique(values.reshape(-1, 32), axis=0)) < 2 * len(values)


@pytest.mark.parametrize(
    ("args", "cause"),
    [(("9B", "Q4"), "no shape '9B'"), (("27B", "Q5"), "no mix 'Q5'"), (("27B", "Q4", 0), "between 4 layers")],
)
def test_bad_arguments(tmp_path, args, cause):
    assert cause in refusal(synthetic.write, tmp_path / "model.gguf", *args)


@pytest.mark.slow
def test_llama_cpp_runs_the_file(llama_cpp, tmp_path):
    synthetic.write(path := tmp_path / "model.gguf", "0.8B", "IQ3", 4)
    ids = llama_cpp("llama-tokenize", "-m", path, "--ids", "-p", "<|im_start|> to<think><|im_end|>")
    assert re.fullmatch(r"\[248045, \d+, 248068, 248046\]", ids.strip())
    flags = ("-n", 8, "-t", 1, "-c", 256, "--temp", 0, "-no-cnv")
    assert re.fullmatch(r"hello[a-z ]+", llama_cpp("llama-completion", "-m", path, "-p", "hello", *flags).strip())

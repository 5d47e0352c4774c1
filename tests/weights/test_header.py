import random
import struct

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Kind

from jinfer.errors import ModelError
from jinfer.weights.formats import BY_NAME
from jinfer.weights.header import MAX_STRINGS, read_header
from tests.blocks import random_blocks

VALUES = {
    Kind.UINT8: [255, 0],
    Kind.INT8: [-128, 127],
    Kind.UINT16: [2**16 - 1, 0],
    Kind.INT16: [-(2**15), 2**15 - 1],
    Kind.UINT32: [2**32 - 1, 0],
    Kind.INT32: [-(2**31), 2**31 - 1],
    Kind.UINT64: [2**64 - 1, 0],
    Kind.INT64: [-(2**63), 2**63 - 1],
    Kind.FLOAT32: [-0.375, 2.0**100],
    Kind.FLOAT64: [0.1, -1e300],
    Kind.BOOL: [True, False],
    Kind.STRING: ["naïve 漢字 🐢\n", ""],
}
# The last one fills whole multiples of 32 bytes, so that no padding ends the file.
TENSORS = {
    "norm": ("F32", (5,)),
    "experts": ("Q8_0", (2, 3, 32)),
    "conv": ("F16", (2, 1, 3, 4)),
    "head": ("Q4_K", (2, 256)),
}


def data_of(name):
    type, (*leading, columns) = TENSORS[name]
    return random_blocks(type, np.prod(leading, dtype=int), columns).reshape(*leading, -1)


def write(path, alignment=None, **options):
    """Writes VALUES and TENSORS with the gguf package."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind, values in VALUES.items():
        writer.add_key_value(f"one.{kind.name}", values[0], kind)
        writer.add_key_value(f"many.{kind.name}", values, Kind.ARRAY, kind)
    for name, (type, _) in TENSORS.items():
        writer.add_tensor(name, data_of(name), raw_dtype=gguf.GGMLQuantizationType[type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def text(content):
    return struct.pack("<Q", len(content)) + content


def entry(key, kind, layout, *values):
    return text(key) + struct.pack("<I" + layout, kind, *values)


def tensor(name=b"w", dimensions=(64, 2), type_id=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, type_id, offset)


def raw(entries=(), tensors=(), version=3, counts=None):
    """A file that the gguf package may refuse to write, with 4096 bytes of data."""
    head = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(entries))))
    head += b"".join([*entries, *tensors])
    return head + bytes(-len(head) % 32 + 4096)


def assert_holds_everything(header):
    for kind, values in VALUES.items():
        assert header.get(f"one.{kind.name}", type(values[0])) == values[0]
        many = header.metadata[f"many.{kind.name}"]
        assert (many if kind == Kind.STRING else many.tolist()) == values
    assert {name: (t.format.name, t.shape) for name, t in header.tensors.items()} == TENSORS
    for name, t in header.tensors.items():
        assert t.path.read_bytes()[t.offset : t.offset + t.nbytes] == data_of(name).tobytes()


def assert_one_line(error, path):
    assert str(error).startswith(f"{path}: ")
    assert str(error).isprintable()


def assert_refused(path, cause, culprit=None):
    with pytest.raises(ModelError) as caught:
        read_header(path)
    assert_one_line(caught.value, culprit or path)
    assert cause in str(caught.value).removeprefix(str(culprit or path))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def parts(path):
    write(path, split_max_tensors=2, small_first_shard=True)
    return [path.with_name(f"model-{number:05d}-of-00003.gguf") for number in (1, 2, 3)]


@pytest.mark.parametrize("alignment", [None, 8, 64, 4096])
def test_agrees_with_the_gguf_package(path, alignment):
    header = read_header(write(path, alignment))
    reader = gguf.GGUFReader(path)
    assert_holds_everything(header)
    assert list(header.metadata) == [key for key in reader.fields if not key.startswith("GGUF.")]
    ours = [(t.name, t.type_id, t.offset, t.nbytes) for t in header.tensors.values()]
    assert ours == [(t.name, t.tensor_type, t.data_offset, t.n_bytes) for t in reader.tensors]


def test_reads_version_2_empty_arrays_bad_utf8_and_scalar_tensors(path):
    entries = [
        entry(b"strings", Kind.ARRAY, "IQ", Kind.STRING, 0),
        entry(b"numbers", Kind.ARRAY, "IQ", Kind.INT32, 0),
        entry(b"latin", Kind.STRING, "Q4s", 4, b"caf\xe9"),
    ]
    path.write_bytes(raw(entries, [tensor(dimensions=())], version=2))
    header = read_header(str(path))
    assert header.get("strings", list) == []
    assert header.get("numbers", np.ndarray).shape == (0,)
    assert header.get("latin", str) == "caf\ufffd"
    assert header.tensors["w"].shape == (1,)


def test_get_checks_presence_and_type(path):
    header = read_header(write(path))
    assert header.get("absent", int, 0) == 0
    assert repr(header.get("one.UINT8", float)) == "255.0"
    with pytest.raises(ModelError, match=r"model\.gguf: the header lacks 'absent'"):
        header.get("absent", int)
    with pytest.raises(ModelError, match=r"model\.gguf: 'one\.STRING' should be of type int, not str"):
        header.get("one.STRING", int, 0)


def test_knows_a_type_newer_than_the_gguf_package(path):
    path.write_bytes(raw(tensors=[tensor(type_id=42)]))
    weight = read_header(path).tensors["w"]
    assert (weight.format, weight.shape, weight.nbytes) == (BY_NAME["Q2_0"], (2, 64), 36)


def test_an_unknown_type_fails_only_when_it_is_used(path):
    path.write_bytes(raw(tensors=[tensor(b"odd", type_id=200), tensor(offset=512)]))
    tensors = read_header(path).tensors
    assert tensors["w"].nbytes == 512
    with pytest.raises(ModelError, match=r"model\.gguf: tensor 'odd' has the unknown type id 200"):
        _ = tensors["odd"].nbytes


def test_gathers_parts_when_the_first_has_no_tensors(parts):
    header = read_header(parts[0])
    assert_holds_everything(header)
    assert [t.path for t in header.tensors.values()] == [parts[1], parts[1], parts[2], parts[2]]


@pytest.mark.parametrize(("flags", "count"), [([], 2), (["--no-tensor-first-split"], 3)])
def test_reads_what_llama_cpp_splits_and_merges(path, llama_cpp, flags, count):
    llama_cpp("llama-gguf-split", "--split-max-tensors", 2, *flags, write(path), path.with_name("cut"))
    first = path.with_name(f"cut-00001-of-{count:05d}.gguf")
    merged = path.with_name("merged.gguf")
    assert_holds_everything(read_header(first))
    llama_cpp("llama-gguf-split", "--merge", first, merged)
    assert_holds_everything(read_header(merged))


def test_refuses_a_missing_part(parts):
    parts[2].unlink()
    assert_refused(parts[0], "part 3 of 3 is missing", parts[2])


def test_refuses_a_part_that_is_cut(parts):
    parts[2].write_bytes(parts[2].read_bytes()[:-1])
    assert_refused(parts[0], "cut short at tensor 'head'", parts[2])


def test_refuses_a_part_in_the_wrong_place(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    assert_refused(parts[0], "not part 3 of model-00001-of-00003.gguf", parts[2])


def test_refuses_parts_that_lack_tensors(parts):
    parts[2].write_bytes(raw([entry(b"split.no", Kind.UINT16, "H", 2)]))
    assert_refused(parts[0], "hold 2 tensors, not 4")


def test_a_later_part_points_to_the_first(parts):
    assert_refused(parts[1], "name the first, model-00001-of-00003.gguf")


def test_refuses_a_renamed_part(path, parts):
    assert_refused(parts[0].rename(path), "must end in -00001-of-00003.gguf")


def test_refuses_what_is_no_file(path):
    assert_refused(path, "No such file")
    assert_refused(path.parent, "Is a directory")


HUGE = 2**64 - 1
BAD_FILES = {
    "it is empty": b"",
    "an HTML page": b'\n<!DOCTYPE html>\n<html lang="en"><title>model.gguf</title></html>',
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n",
    r"starts with b'PK\x03\x04'": b"PK\x03\x04" + bytes(100),
    "version 1 is not supported": raw(version=1),
    "only little-endian": raw(version=3 << 24),
    f"counts {HUGE:,} tensors": raw(counts=(HUGE, 0)),
    f"counts {HUGE:,} metadata keys": raw(counts=(0, HUGE)),
    f"counts {HUGE:,} strings": raw([entry(b"k", Kind.ARRAY, "IQ", Kind.STRING, HUGE)]),
    f"counts {HUGE:,} numbers": raw([entry(b"k", Kind.ARRAY, "IQ", Kind.FLOAT32, HUGE)]),
    "ends inside its header": raw([entry(b"k", Kind.STRING, "Q", HUGE)]),
    "name at byte 24 has 3,000 characters": raw([struct.pack("<Q", 3000)]),
    "unsupported type 13": raw([entry(b"k", 13, "I", 0)]),
    "unsupported type 9": raw([entry(b"k", Kind.ARRAY, "IQ", Kind.ARRAY, 1)]),
    "key 'k' is listed twice": raw([entry(b"k", Kind.UINT8, "B", 0)] * 2),
    "alignment is not a power of two": raw([entry(b"general.alignment", Kind.UINT32, "I", 0)]),
    r"tensor 'a\nb' is listed twice": raw(tensors=[tensor(b"a\nb")] * 2),
    "'w' claims 5 dimensions": raw(tensors=[tensor(dimensions=[1] * 5)]),
    "'w' are not whole Q4_K blocks": raw(tensors=[tensor(type_id=12)]),
    "'w' does not start at a multiple of 32": raw(tensors=[tensor(offset=4)]),
    "cut short at tensor 'far'": raw(tensors=[tensor(b"far", offset=2**63)]),
    "cut short at tensor 'wraps'": raw(tensors=[tensor(b"wraps", dimensions=(2**32, 2**32))]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_refuses_a_bad_file(path, cause):
    path.write_bytes(BAD_FILES[cause])
    assert_refused(path, cause)


def test_refuses_a_count_that_fits_the_file_but_is_absurd(path):
    count = MAX_STRINGS + 1
    with path.open("wb") as file:
        file.write(raw([entry(b"k", Kind.ARRAY, "IQ", Kind.STRING, count)]))
        file.truncate(9 * count)
    assert_refused(path, f"counts {count:,} strings, over the limit")


def test_a_truncation_names_its_place(path):
    whole = write(path).read_bytes()
    experts = read_header(path).tensors["experts"]
    for size, cause in [
        (len(whole) - 1, f"cut short at tensor 'head': it has {len(whole) - 1:,} of {len(whole):,} bytes"),
        (experts.offset + 10, "cut short at tensor 'experts'"),
        (whole.index(b"experts"), "ends inside its header"),
    ]:
        path.write_bytes(whole[:size])
        assert_refused(path, cause)


def test_every_truncation_is_refused(path):
    with write(path).open("r+b") as file:
        for size in reversed(range(path.stat().st_size)):
            file.truncate(size)
            assert_refused(path, "cut short" if size >= 4 else "not a GGUF file")


@pytest.mark.slow
def test_a_corrupted_header_is_refused_or_stays_inside_the_file(path):
    whole = write(path, alignment=32).read_bytes()
    rng = random.Random(0)
    refusals = 0
    header_size = read_header(path).tensors["norm"].offset
    with path.open("r+b", buffering=0) as file:
        for _ in range(3000):
            damaged = bytearray(whole)
            for position in rng.sample(range(header_size), rng.choice([1, 1, 2, 8])):
                damaged[position] = rng.choice([0, 1, 255, rng.randrange(256)])
            file.seek(0)
            file.write(damaged)
            try:
                assert all(t.offset + t.nbytes <= len(whole) for t in read_header(path).tensors.values())
            except ModelError as error:
                assert_one_line(error, path)
                refusals += 1
    assert 0 < refusals < 3000


@pytest.mark.parametrize("shift", [32, 224], ids=["in part", "wholly"])
def test_a_tensor_that_overlaps_the_next_is_refused(tmp_path, shift):
    path = tmp_path / "model.gguf"
    write(path)
    tensors = read_header(path).tensors
    offset = tensors["conv"].offset - tensors["norm"].offset
    entry = struct.pack("<IQ", gguf.GGMLQuantizationType.F16, offset)
    moved = struct.pack("<IQ", gguf.GGMLQuantizationType.F16, offset - shift)
    path.write_bytes(path.read_bytes().replace(entry, moved))
    with pytest.raises(ModelError, match="tensor 'experts' overlaps tensor 'conv'"):
        read_header(path)

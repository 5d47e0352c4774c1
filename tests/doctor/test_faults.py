"""Each of the doctor's tests passes on a virtual device, and fails when a fault is put beneath its check."""

import itertools
import json

import jax
import numpy as np
import pytest

from jinfer.devices import link
from jinfer.doctor import arithmetic, bandwidth, memory, worker
from jinfer.doctor.tasks import Task

WORDS = 1 << 16  # in each of four blocks


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(memory, "BLOCK_BYTES", 4 * WORDS)
    monkeypatch.setattr(worker, "_matrix_size", lambda device: 64)


def perform(test, devices=("CPU1",), seconds=0):
    return worker.run_task(json.dumps(Task(test, devices, devices, seconds, 1 << 20)))


def fault_in(test, *arguments, **keywords):
    result = perform(test, *arguments, **keywords)
    assert result["wrong"]
    return result["error"]


def spoil(monkeypatch, module, name, change, calls):
    """Changes in place what those calls of a function give."""
    honest = getattr(module, name)
    count = itertools.count(1)

    def spoiled(*arguments):
        result = honest(*arguments)
        if next(count) not in calls:
            return result
        values = np.array(result)
        change(values)
        return jax.device_put(values, result.device) if isinstance(result, jax.Array) else values

    monkeypatch.setattr(module, name, spoiled)


def flip_a_bit(values):
    values.reshape(-1).view(np.uint32)[1000] ^= 1


@pytest.fixture
def cells(monkeypatch):
    """Sets what the memory does to each pattern, as an array [blocks, words], between the write and the read."""

    def set_fault(fault):
        def write(blocks, keys, honest=memory.write):
            honest(blocks, keys)
            words = np.array(blocks)
            fault(words)
            blocks[:] = jax.device_put(list(words), blocks[0].device)

        monkeypatch.setattr(memory, "write", write)

    return set_fault


@pytest.mark.parametrize(("stuck", "pattern"), [(1, "zeros"), (0, "ones")])
def test_a_stuck_bit_is_found_with_its_place(cells, stuck, pattern):
    def fault(words):
        words[2, 777] = words[2, 777] & ~np.uint32(1 << 31) | stuck << 31

    cells(fault)
    found = f"1 of 262,144 words are wrong in the pattern '{pattern}', in the bits 0x80000000; the first is at byte "
    assert fault_in("memory").startswith(f"{found}{4 * (2 * WORDS + 777):,} ")


def test_a_bit_that_follows_its_neighbour_is_found(cells):
    def fault(words):
        words[0, 5] = words[0, 5] & ~np.uint32(2) | (words[0, 5] & 1) << 1

    cells(fault)
    assert "'even bits', in the bits 0x00000002; the first is at byte 20 " in fault_in("memory")


@pytest.mark.parametrize("line", [0, 9, 15, 17])
def test_a_dead_address_line_is_found_within_a_block_and_between_blocks(cells, line):
    def fault(words):
        words.reshape(-1)[:] = words.reshape(-1)[np.arange(words.size) | 1 << line]

    cells(fault)
    assert "words are wrong in the pattern 'addresses'" in fault_in("memory")


def test_the_patterns_go_into_the_memory_that_was_taken():
    blocks = memory.allocate(jax.devices()[1], 1 << 20)
    addresses = [block.unsafe_buffer_pointer() for block in blocks]
    memory.write(blocks, np.array([[0, 0, 7]] * 4, np.uint32))
    assert [block.unsafe_buffer_pointer() for block in blocks] == addresses and (np.array(blocks) == 7).all()


@pytest.mark.parametrize(("room", "outcome"), [(7, "1 round"), (0, "too little memory is free")])
def test_memory_that_is_taken_meanwhile_is_no_fault(monkeypatch, room, outcome):
    def zeros(*arguments, honest=jax.numpy.zeros, count=itertools.count(), **keywords):  # noqa: B008
        if next(count) >= room:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return honest(*arguments, **keywords)

    monkeypatch.setattr("jax.numpy.zeros", zeros)
    result = worker.run_task(json.dumps(Task("memory", ["CPU1"], ["CPU1"], 0, 2 << 20)))
    assert "error" not in result and outcome in str(result)


@pytest.mark.parametrize(("call", "type"), [(1, "float32"), (2, "float16"), (3, "bfloat16"), (4, "int8")])
def test_one_wrong_value_of_one_product_is_found(monkeypatch, call, type):
    spoil(monkeypatch, arithmetic, "multiply", lambda x: np.add.at(x, (3, 5), 1), [call])
    assert fault_in("arithmetic") == f"1 of 4,096 values are wrong in product {call} ({type})"


def test_the_products_go_on_for_the_time_that_is_asked(monkeypatch):
    spoil(monkeypatch, arithmetic, "multiply", np.ndarray.sort, [30])
    assert "wrong in product 30 " in fault_in("arithmetic", seconds=600)


def test_a_kernel_that_is_always_wrong_or_not_repeatable_is_found(monkeypatch):
    spoil(monkeypatch, arithmetic, "multiply_quantized", lambda x: x[9].fill(0), [1])
    assert "a row is 1 of its length from NumPy's" in fault_in("kernels")
    spoil(monkeypatch, arithmetic, "multiply_quantized", flip_a_bit, [5])
    assert "values are wrong in product" in fault_in("kernels", seconds=600)


@pytest.mark.parametrize(
    ("test", "function"), [("bandwidth", "increment"), ("transfers", "upload"), ("transfers", "download")]
)
def test_data_that_is_damaged_once_on_its_way_is_found(monkeypatch, test, function):
    spoil(monkeypatch, bandwidth, function, flip_a_bit, [3])
    error = fault_in(test)
    assert error.startswith("1 of 65,536 words are wrong") and error.endswith("from byte 4,000 on")


def test_a_damaged_copy_between_gpus_is_found(monkeypatch):
    spoil(monkeypatch, link, "_round_trip", flip_a_bit, [2])
    assert "from CPU2 to CPU1 arrives with 1 of 2,621,440 values wrong" in fault_in("copies", ["CPU2", "CPU1"])


def test_a_wrong_sum_is_found(monkeypatch):
    monkeypatch.setattr("jax.lax.psum", lambda x, axis, honest=jax.lax.psum: honest(x, axis).at[0, 0].add(1))
    assert "sums are wrong" in fault_in("sums", ["CPU0", "CPU1"])


@pytest.mark.parametrize("test", ["start", "memory", "arithmetic", "bandwidth", "transfers", "kernels"])
def test_a_healthy_device_passes(test):
    assert "summary" in perform(test)


@pytest.mark.parametrize("test", ["copies", "sums"])
def test_a_healthy_link_passes(monkeypatch, test):
    monkeypatch.setattr(link, "SIZES", [5120])
    assert perform(test, ["CPU0", "CPU1"]) == {"summary": "5,120 values"}

"""Conversations come back from the disk after a sleep or a restart, and no bit of a reply changes."""

import logging
import subprocess
import sys

import pytest

from jinfer.errors import RequestError, UnavailableError
from jinfer.kv_cache.disk.directory import ENTRIES_DIRECTORY
from tests import tiny_vision
from tests.engine.support import SAMPLED, assert_all_came_back, compilations, laid_out, outcome, text, tile
from tests.kv_cache.support import full_disk

REPLY = SAMPLED | {"max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("conversations") / "saved"


@pytest.fixture(scope="module")
def engine(engine_for, folder):
    return engine_for("qwen3", ctx_size=512, parallel=2, slot_save_path=str(folder))


@pytest.fixture
def turn(job):
    def ask(engine, parts, **options):
        prompt, images = laid_out(parts, tiny_vision.IDS["<|image_pad|>"])
        return job(engine, prompt, images=images, **REPLY | options).wait()

    return ask


def assert_goes_on(engine, turn, parts, earlier):
    """The next turn computes only what is new, and gives what a cold run does."""
    parts = [*parts, *earlier.tokens, *text(9, 20)]
    warm = turn(engine, parts)
    cold = turn(engine, parts, cache_prompt=False)
    assert (warm.last.cached, cold.last.cached) == (len(earlier.sequence.tokens) - 1, 0)
    assert outcome(warm) == outcome(cold)
    return parts, warm


def test_a_conversation_outlasts_a_sleep(engine, turn, job):
    first = turn(engine, text(1, 150))
    engine.sleep()
    assert_goes_on(engine, turn, text(1, 150), first)
    assert_all_came_back(engine, job)


@pytest.mark.slow
def test_slot_actions(engine, turn, folder):
    actions = engine.conversations
    first = turn(engine, text(2, 100))
    slot = engine.call(lambda core: core.scheduler.free_slots[-1])
    saved = actions.save(slot, "résumé 1.bin")
    assert saved.tokens == 111 and saved.bytes > 4 * engine.plan.page_bytes
    assert actions.save(slot, "again").bytes == (folder / "again").stat().st_size
    assert [actions.erase(slot).tokens, actions.erase(slot).tokens] == [111, 0]
    assert engine.call(lambda core: core.scheduler.cache.match_prefix(first.sequence.tokens).length) == 0
    assert actions.restore(1 - slot, "résumé 1.bin")[:2] == (111, 4 * engine.plan.page_bytes)
    assert engine.call(lambda core: core.scheduler.cache.match_prefix(first.sequence.tokens).length) == 111
    engine.sleep()
    assert actions.save(1 - slot, "asleep").tokens == 111 and engine.is_sleeping
    assert actions.restore(0, "asleep").tokens == 111 and not engine.is_sleeping
    assert_goes_on(engine, turn, text(2, 100), first)
    for slot, name, cause in [(2, "a", "from 0 to 1"), (0, "../a", "without a folder"), (0, "never", "no saved")]:
        with pytest.raises(RequestError, match=cause):
            actions.restore(slot, name)


@pytest.mark.slow
def test_a_sleep_in_the_middle_of_a_named_save_only_delays_it(engine, turn, monkeypatch):
    turn(engine, text(3, 100))
    slot = engine.call(lambda core: core.scheduler.free_slots[-1])
    calls = []

    def call(function, wake):
        calls.append(engine.sleep() if len(calls) == 3 else None)
        return engine.call(function, wake)

    monkeypatch.setattr(engine.conversations, "call", call)
    assert engine.conversations.save(slot, "interrupted").tokens == 111 and engine.is_sleeping


@pytest.mark.slow
def test_with_a_full_disk_the_engine_goes_on(engine, turn, caplog):
    first = turn(engine, text(4, 100))
    engine.sleep()
    turn(engine, text(5, 100))
    slot = engine.call(lambda core: core.scheduler.free_slots[-1])
    with full_disk(4000):
        with pytest.raises(UnavailableError, match=r"'full' cannot be saved: .*too large"):
            engine.conversations.save(slot, "full")
        engine.sleep()
    [warning] = (record.message for record in caplog.records if record.levelno >= logging.WARNING)
    assert warning.startswith("not all conversations could be saved") and warning.endswith("File too large")
    assert turn(engine, text(5, 100)).last.cached < 32
    assert_goes_on(engine, turn, text(4, 100), first)


@pytest.mark.slow
def test_a_restart_with_other_sizes_and_another_split(engine_for, turn, drafter_file, vision_files, tmp_path):
    model = tiny_vision.with_markers(drafter_file("hybrid-mtp", "q8_0"), tmp_path / "model.gguf")
    options = {"mmproj": str(vision_files()[1]), "image_max_tokens": 30, "slot_save_path": str(tmp_path / "saved")}
    options |= {"spec_type": "draft-mtp", "spec_draft_n_max": 3}
    parts = [*text(1, 70), tile(1, 3, 5), *text(2, 30)]
    before = engine_for(model, ctx_size=320, parallel=2, **options)
    first = turn(before, parts)
    before.close()
    after = engine_for(model, ctx_size=256, parallel=1, device="CPU1,CPU0", **options)
    assert turn(after, [*parts[:70], tile(2, 3, 5), *parts[71:], *first.tokens]).last.cached == 0
    parts, second = assert_goes_on(after, turn, parts, first)
    after.sleep()
    parts, third = assert_goes_on(after, turn, parts, second)
    assert 0 < third.last.accepted == turn(after, parts, cache_prompt=False).last.accepted  # the drafter's memory too


@pytest.mark.slow
def test_tensor_parallelism_with_a_draft_model(engine_for, turn, drafter_file, tmp_path):
    options = {"device": "CPU0,CPU1", "split_mode": "tensor", "cache_type_k": "bf16", "slot_save_path": str(tmp_path)}
    options |= {"spec_type": "draft-simple", "model_draft": drafter_file("small-dense"), "ctx_size": 192, "parallel": 1}
    engine = engine_for(drafter_file("hybrid"), **options)
    first = turn(engine, text(1, 100))
    with compilations() as compiled:
        engine.sleep()
        assert_goes_on(engine, turn, text(1, 100), first)
    assert not [event for event in compiled if "backend_compile" in event]


@pytest.mark.slow
def test_other_options_find_it_stale_and_a_deadline_of_0_saves_nothing(engine, engine_for, turn, folder, caplog):
    turn(engine, text(6, 100))
    engine.sleep()
    entries = set((folder / ENTRIES_DIRECTORY).iterdir())
    other = engine_for(
        "qwen3", ctx_size=512, parallel=2, slot_save_path=str(folder), slot_save_seconds=0, cache_type_v="bf16"
    )
    assert turn(other, text(6, 100)).last.cached == 0
    other.close()
    assert "with another model or other options" in caplog.text and "--slot-save-seconds has run out" in caplog.text
    assert set((folder / ENTRIES_DIRECTORY).iterdir()) == entries


def test_a_bad_folder_is_refused_and_actions_need_one(engine_for, llm, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RequestError, match="--slot-save-path cannot be used"):
        engine_for("qwen3", slot_save_path=str(tmp_path / "file"))
    with pytest.raises(RequestError, match="need --slot-save-path"):
        llm._engine.conversations.erase(0)


@pytest.mark.slow
def test_a_program_that_never_closes_its_model_saves_and_keeps_its_log(tiny_file, tmp_path):
    program = f"""
import logging, jinfer
llm = jinfer.LLM({str(tiny_file("qwen3", "q8_0"))!r}, threads=1, ctx_size=128, slot_save_path={str(tmp_path)!r})
llm.generate([1] * 50, max_tokens=1)
assert not logging.root.handlers
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr, len(list((tmp_path / ENTRIES_DIRECTORY).glob("entry-*")))) == (0, "", 1)

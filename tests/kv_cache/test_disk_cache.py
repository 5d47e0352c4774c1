"""What is saved, restored and evicted, on the fake device."""

import random

import pytest

from jinfer.errors import BusyError, RequestError
from jinfer.kv_cache.disk.tasks import DiskTask
from jinfer.kv_cache.scopes import scoped
from tests.engine.test_scheduler import PAGE
from tests.kv_cache.support import ROW_BYTES, Server, bytes_in, conversation, entries_in

pytestmark = pytest.mark.usefixtures("quick")
both_kinds = pytest.mark.parametrize("snapshots", [None, 8], ids=["dense", "recurrent"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_traffic_saves_and_restarts(tmp_path, seed):
    """The device checks each page and state that it computes on."""
    rng = random.Random(seed)
    everyone = []
    is_limited = seed % 4 == 0
    size = rng.randint(3, 20) * ROW_BYTES if is_limited else 1e9
    kinds = rng.choice([[None], [0, 1, 5, 5]])

    def start(pages):
        sizes = {"slots": rng.randint(1, 4), "pages": pages, "budget": rng.choice([3, 16]), "lag": seed % 2}
        server = Server(
            tmp_path, rng.randint(1, 4), size, snapshots=rng.choice(kinds), swap=rng.choice([0, 9]), **sizes
        )
        server.drafts = lambda: (rng.randint(0, 4), rng.randint(0, 4))
        return server

    for _ in range(4):
        server = start(rng.randint(4, 14))
        wanted = len(everyone) + 8
        while len(everyone) < wanted:
            if rng.random() < 0.3:
                known = rng.choice(everyone).tokens if everyone else []
                prompt = known[: rng.choice([99, rng.randint(0, len(known))])] + rng.choices(
                    [0, 1], k=rng.randint(1, 9)
                )
                prompt = prompt[: server.pages * PAGE - 1]
                reply = rng.randint(1, min(6, server.pages * PAGE - len(prompt)))
                everyone.append(server.add(prompt, reply, [rng.randint(1, len(prompt))]))
            if everyone and rng.random() < 0.03:
                rng.choice(everyone[-3:]).cancelled = True
            server.step()
        server.finish()
        assert not server.scheduler._prefetches
        server.save()
        assert bytes_in(tmp_path) <= size
        for sequence in [] if is_limited else everyone[-8:]:
            kept = server.cache.match_prefix(sequence.tokens).length
            later = start(16)
            least = kept if kept >= PAGE else 0
            assert later.snapshots == 0 or later.ask([*sequence.tokens, 0]) >= least
        assert is_limited or server.save() == 0
    assert all(sequence.cancelled or len(sequence.tokens) == sequence.max_length for sequence in everyone)


@both_kinds
def test_nothing_is_written_twice_and_short_conversations_share_an_entry(tmp_path, snapshots):
    server = Server(tmp_path, rows=20, snapshots=snapshots)
    states = 1 if snapshots else 0
    for last in (2, 3, 4):
        server.ask([*conversation(0, 20), last, last])
    # There is a snapshot at each end, and one where they part.
    assert server.save() == (5 + 3 + 4 * states) * ROW_BYTES and len(entries_in(tmp_path)) == 1 + states
    later = Server(tmp_path, snapshots=snapshots)
    assert later.ask([*conversation(0, 20), 3, 3, 1, 1, 1]) == 22
    assert later.save() == (2 + states) * ROW_BYTES


def test_what_has_been_swapped_to_the_host_is_saved_too(tmp_path):
    server = Server(tmp_path, pages=8, snapshots=1, swap=100)
    for first in (2, 3):
        server.ask(conversation(first, 30))
    server.save()
    assert [Server(tmp_path, snapshots=1).ask(conversation(first, 31)) for first in (2, 3)] == [30, 30]


def test_the_budget_evicts_the_least_recently_used_from_its_end(tmp_path):
    def use(*firsts):
        server = Server(tmp_path, size=6 * 5 * ROW_BYTES)  # an entry of four rows takes nearly five
        for first in firsts:
            server.ask(conversation(first, 32))
        server.save()

    use(2, 3, 4)
    use(2)
    use(5)
    assert [Server(tmp_path).ask(conversation(first, 33)) for first in (2, 3, 4, 5)] == [32, 0, 32, 32]
    use(6, 7, 8, 9)
    assert [Server(tmp_path).ask(conversation(first, 33)) for first in (5, 6, 7, 8, 9)] == [0, 0, 32, 32, 32]
    Server(tmp_path, size=5 * 5 * ROW_BYTES).save()
    assert [Server(tmp_path).ask(conversation(first, 33)) for first in (7, 8, 9)] == [16, 32, 32]


def test_a_save_that_is_cut_off_has_done_the_most_recent_as_far_as_a_snapshot(tmp_path):
    server = Server(tmp_path, snapshots=8)
    server.ask(conversation(2, 40))
    server.ask(conversation(3, 40), snapshot_positions=[14])
    task = DiskTask(server.disk.save_all(server.cache))
    while len(entries_in(tmp_path)) < 2:
        task.run(0)
    task.cancel()
    assert [Server(tmp_path, snapshots=8).ask(conversation(first, 41)) for first in (2, 3)] == [0, 14]


def test_another_models_entries_are_skipped_and_wait_for_their_turn_to_go(tmp_path, caplog):
    server = Server(tmp_path)
    server.ask(conversation(2, 32))
    server.save()
    theirs = entries_in(tmp_path)
    other = Server(tmp_path, size=4 * 5 * ROW_BYTES, fingerprint="other")
    assert (
        other.ask(conversation(2, 32)) == 0 and "skipping 2 entries that were saved with another model" in caplog.text
    )
    other.save()
    assert theirs < entries_in(tmp_path)
    other.ask(conversation(3, 32))
    other.save()
    assert not theirs & entries_in(tmp_path) and len(caplog.records) == 1


@pytest.mark.parametrize(("slots", "pages", "passes"), [(3, 100, True), (2, 100, False), (3, 30, False)])
def test_during_a_restore_decoding_goes_on_and_others_pass_if_there_is_room(tmp_path, slots, pages, passes):
    server = Server(tmp_path)
    server.ask(conversation(2, 80))
    server.save()
    server = Server(tmp_path, slots=slots, pages=pages)
    decoding = server.add([3], 12)
    server.step()
    restored = server.add(conversation(2, 81))
    short = server.add(conversation(4, 40))
    for _ in range(4):
        assert server.step()[0].sequence is decoding
    assert restored.slot < 0 and (short.slot >= 0) == passes
    server.finish()
    assert restored.cached == 80


@both_kinds
def test_a_named_save_is_never_evicted_until_it_is_replaced_or_deleted(tmp_path, snapshots):
    server = Server(tmp_path, size=0, snapshots=snapshots)
    for first, name in [(2, "a"), (3, "b"), (4, "b")]:
        server.ask(conversation(first, 30))
        assert server.save_as(name, conversation(first, 30)).tokens == 30
    Server(tmp_path, size=0, fingerprint="other").save()
    later = Server(tmp_path, snapshots=snapshots)
    assert later.restore("a") == conversation(2, 30) and later.cache.match_prefix(conversation(2, 30)).length == 30
    assert [later.ask(conversation(first, 31)) for first in (3, 4)] == [0, 30]
    for name in "ab":
        (tmp_path / name).unlink()
    server.save()
    assert not entries_in(tmp_path)


def test_named_saves_say_why_they_cannot_be_made_or_restored(tmp_path):
    server = Server(tmp_path)
    server.ask(conversation(2, 30))
    server.save_as("a", conversation(2, 30))
    assert server.save_as("empty", []).tokens == 0 and server.restore("empty") == []
    with pytest.raises(RequestError, match="has left the cache"):
        server.save_as("a", conversation(3, 30))
    with pytest.raises(RequestError, match="another model"):
        Server(tmp_path, fingerprint="other").restore("a")
    with pytest.raises(RequestError, match="has 30 tokens, and the context only 28"):
        Server(tmp_path, pages=7).restore("a")
    busy = Server(tmp_path, pages=8)
    busy.add([3], 9)
    busy.step()
    with pytest.raises(BusyError, match="no room"):
        busy.restore("a")


@both_kinds
def test_erasing_leaves_what_another_conversation_shares(tmp_path, snapshots):
    server = Server(tmp_path, snapshots=snapshots)
    one = [*conversation(0, 10), *conversation(2, 11)]
    other = [*conversation(0, 10), *conversation(3, 11)]
    for prompt in (one, other):
        server.ask(prompt)
    server.cache.erase(one)
    assert (server.cache.match_prefix(one).shared, server.cache.match_prefix(other).length) == (10, 21)
    server.cache.erase(other)
    server.audit()
    assert len(server.cache.pages.free_list) == server.pages and not (snapshots and server.cache.snapshots.evictable)


@both_kinds
def test_owners_and_salts_share_nothing_in_memory_or_on_disk(tmp_path, snapshots):
    scopes = [{}, {"owner": "a"}, {"owner": "b"}, {"cache_salt": "a"}, {"owner": "a", "cache_salt": "a"}]
    server = Server(tmp_path, snapshots=snapshots)
    for scope in scopes:
        assert Server(tmp_path, snapshots=snapshots).ask(conversation(2, 21), **scope) == 0
        assert server.ask(conversation(2, 20), **scope) == 0
        server.save()
        assert Server(tmp_path, snapshots=snapshots).ask(conversation(2, 21), **scope) == 20
    assert [server.ask(conversation(2, 21), **scope) for scope in scopes] == [20] * len(scopes)


def test_a_named_save_is_its_owners(tmp_path):
    server = Server(tmp_path)
    server.ask(conversation(2, 20), owner="a")
    server.save_as("name", scoped(conversation(2, 20), "a"), "a")
    with pytest.raises(RequestError, match="another API key"):
        server.restore("name", "b")
    with pytest.raises(RequestError, match="another API key"):
        server.save_as("name", [], "b")
    assert len(Server(tmp_path).restore("name", "a")) == 20


@pytest.mark.parametrize(("weights", "cached"), [("same", 20), ("edited", 0)])
def test_a_restore_waits_for_the_content_hash_while_others_go_on(tmp_path, weights, cached):
    server = Server(tmp_path)
    server.ask(conversation(2, 20))
    server.save_as("name", conversation(2, 20))
    server = Server(tmp_path, weights=None)
    waiting = server.add(conversation(2, 21))
    other = server.add(conversation(3, 5))
    for _ in range(10):
        server.step()
    assert waiting in server.scheduler.waiting and len(other.tokens) == 6
    server.content_hash.set_result(weights)
    server.finish()
    assert waiting.cached == cached
    if not cached:
        with pytest.raises(RequestError, match="another model"):
            server.restore("name")


def test_a_save_does_not_lean_on_entries_of_other_weights(tmp_path):
    for weights in ("same", "edited"):
        server = Server(tmp_path, weights=None)
        server.scheduler.disk = None
        server.ask(conversation(2, 20))
        server.content_hash.set_result(weights)
        assert server.save() == 5 * ROW_BYTES

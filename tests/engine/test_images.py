"""Images in the engine: no chunking, cache hit, draft or placement changes a bit of the reply."""

import dataclasses
import functools

import pytest

from jinfer.errors import RequestError
from jinfer.executor.speculative.costs import StepCostModel
from tests import tiny_vision
from tests.engine.support import SAMPLED, assert_all_came_back, compilations, laid_out, outcome, text, tile

SIZES = {"ctx_size": 320, "parallel": 2, "image_max_tokens": 30}
TWO = {"device": "CPU0,CPU1", "spec_draft_n_max": 3}
# Any -md, and the options.
SETUPS = {
    "MTP, a layer split": (None, TWO | {"spec_type": "ngram-mod,draft-mtp", "ubatch_size": 7}),
    "DFlash2 and a draft on the host": ("dflash2", TWO | {"spec_type": "draft-dflash2", "mmproj_offload": False}),
    "a small model": ("small-hybrid", {"spec_type": "draft-simple", "spec_draft_n_max": 3, "ubatch_size": 16}),
}


@pytest.fixture(scope="module")
def vision_engine(engine_for, drafter_file, vision_files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision_engine")
    _, projector = vision_files()

    @functools.cache
    def marked(name):
        path = drafter_file(name, "q8_0")
        return path if "dflash" in name else tiny_vision.with_markers(path, folder / f"{name}.gguf")

    @functools.cache
    def start(draft=None, **options):
        return engine_for(
            marked("hybrid-mtp"), mmproj=str(projector), model_draft=draft and marked(draft), **SIZES | options
        )

    return start


@pytest.fixture
def ask(job):
    def submit(engine, parts, max_tokens=30, **options):
        prompt, images = laid_out(parts, tiny_vision.IDS["<|image_pad|>"])
        return job(engine, prompt, images=images, max_tokens=max_tokens, **SAMPLED | options)

    return submit


def test_the_cache_knows_images_by_content(vision_engine, ask, monkeypatch):
    engine = vision_engine()
    one = tile(1, 3, 5)
    twin = tile(2, 3, 5)
    encoded = []
    encode = engine.encoder.encode
    cache = engine._core.executor.encoder_cache
    monkeypatch.setattr(cache, "_encode", lambda tile: encoded.append(tile) or encode(tile))
    prompts = [[*text(0, 40), each, *text(1, 9)] for each in (one, twin, one)]
    first, other, again = (ask(engine, prompt).wait() for prompt in prompts)
    assert outcome(again) == outcome(first) != outcome(other)
    assert other.last.cached <= 40 and again.last.cached > 40 + 15
    assert outcome(other) == outcome(ask(engine, prompts[1], cache_prompt=False).wait())
    assert ask(engine, [5, one, 5]).wait().tokens and encoded == [one, twin]
    another_keys = dataclasses.replace(one, scope="another key")
    for start in (6, 7):
        assert ask(engine, [start, another_keys, 5], max_tokens=1).wait().tokens
    assert encoded == [one, twin, another_keys]


def test_without_a_projector_an_image_is_refused(llm, ask):
    with pytest.raises(RequestError, match="--mmproj"):
        ask(llm._engine, [1, tile(0, 1, 1), 1])


@pytest.mark.slow
@pytest.mark.parametrize("name", SETUPS)
def test_two_turns_in_a_crowd_are_those_of_one_device_without_drafts(vision_engine, ask, job, monkeypatch, name):
    def turns(engine):
        firsts = [ask(engine, prompt) for prompt in prompts]
        longer = [
            [*prompt, *first.wait().tokens, tile(9, 2, 3), 7] for prompt, first in zip(prompts, firsts, strict=True)
        ]
        return firsts, [ask(engine, prompt).wait() for prompt in longer]

    monkeypatch.setattr(StepCostModel, "observe", lambda *_: None)
    prompts = [[tile(3, 6, 4), 1], [*text(3, 13), tile(4, 1, 1), 1, tile(5, 3, 10), *text(4, 9)], [2, tile(6, 4, 2)]]
    draft, options = SETUPS[name]
    engine = vision_engine(draft, **options)
    wanted = turns(vision_engine())
    with compilations() as compiled:
        firsts, seconds = turns(engine)
    assert list(map(outcome, firsts + seconds)) == [outcome(each) for jobs in wanted for each in jobs]
    assert [each.last.cached for each in seconds] == [len(each.sequence.tokens) - 1 for each in firsts]
    assert sum(each.last.accepted for each in seconds) > 15 and compiled == []
    assert_all_came_back(engine, job)

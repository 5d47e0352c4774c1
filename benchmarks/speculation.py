"""Runs engines with and without drafts in lockstep, and prints a Markdown table of the ratios of their speeds."""

import argparse
import difflib
import sys
from collections.abc import Iterator, Sequence
from statistics import mean, median
from typing import Any

import psutil

import jinfer
from benchmarks.context import small_and_large
from benchmarks.lockstep import Pair, in_lockstep
from benchmarks.machine import processor
from benchmarks.models import model_path
from benchmarks.speculation_texts import CODE, EDITS, PROSE
from benchmarks.turns import spread
from jinfer.text.chat import Chat

Job = Sequence[str | list[int]]  # a user's messages or token ids, which run at once
Row = Sequence[str]


def measure(args: argparse.Namespace, model: str, jobs: Sequence[Job], drafts: dict, **sampling: Any) -> list[Pair]:
    """Each pass has new engines, and no job comes twice in one, so no engine has seen the text before."""
    path = model_path(model)
    pairs = []
    options = {"threads": args.threads, "ctx_size": 4096, "cache_prompt": False, "max_tokens": args.tokens} | sampling
    for seed in range(args.passes):
        with (
            jinfer.LLM(path, spec_type="none", seed=seed, **options) as plain,
            jinfer.LLM(path, **drafts, seed=seed, **options) as drafting,
        ):
            pairs += in_lockstep(plain, drafting, ([render(plain, prompt) for prompt in job] for job in jobs))
    return pairs


def render(llm: jinfer.LLM, prompt: str | list[int]) -> str | list[int]:
    return (
        llm._input_processor.render(Chat([{"role": "user", "content": prompt}])) if isinstance(prompt, str) else prompt
    )


def acceptance(pairs: Sequence[Pair]) -> str:
    timings = [reply.timings for _, run in pairs for reply in run.replies]
    accepted = sum(t.draft_n_accepted for t in timings)
    drafted = sum(t.draft_n for t in timings)
    return f"{accepted} of {drafted} drafted, in {sum(t.predicted_n for t in timings)} tokens"


def speeds(what: str, pairs: Sequence[Pair]) -> Row:
    rates = [(first.rate, second.rate) for first, second in pairs]
    return (
        what,
        spread([second / first for first, second in rates]),
        spread([first.seconds / second.seconds for first, second in pairs]),
        f"{median(second for _, second in rates):.1f} against {median(first for first, _ in rates):.1f}",
        acceptance(pairs),
    )


def alone(prompts: Sequence[str]) -> list[Job]:
    return [[prompt] for prompt in prompts]


def small_model(args: argparse.Namespace) -> dict[str, Any]:
    return {"spec_type": "draft-simple", "spec_draft_model": model_path(args.drafter)}


def control(args: argparse.Namespace) -> Iterator[Row]:
    """What the method makes of two engines that are the same."""
    yield speeds(f"No drafts on either side, {args.model}", measure(args, args.model, alone(PROSE), {"spec_type": ()}))


def rewrite(args: argparse.Namespace) -> Iterator[Row]:
    jobs = alone([edit.prompt for edit in EDITS])
    right = 0
    pairs = measure(args, args.model, jobs, {"spec_type": "ngram-map-k4v"}, temperature=0, max_tokens=8 * args.tokens)
    for edit, [reply] in zip(EDITS * args.passes, (run.replies for run, _ in pairs), strict=True):
        right += edit.result in reply.text
        if edit.result not in reply.text:
            lines = edit.result.splitlines(), reply.text.splitlines()
            print(*difflib.unified_diff(*lines, "the edited file", "the reply", lineterm=""), sep="\n", file=sys.stderr)
    yield speeds(f"Rewriting a file, {args.model}, n-grams; {right} of {len(pairs)} replies are the edited file", pairs)


def code(args: argparse.Namespace) -> Iterator[Row]:
    pairs = measure(args, args.model, alone(CODE), small_model(args), temperature=0, max_tokens=2 * args.tokens)
    yield speeds(f"Writing code, {args.model}, drafted by {args.drafter}", pairs)


def prose(args: argparse.Namespace) -> Iterator[Row]:
    yield speeds(f"Prose, {args.model}, n-grams", measure(args, args.model, alone(PROSE), {"spec_type": "ngram-mod"}))


def hot_prose(args: argparse.Namespace) -> Iterator[Row]:
    pairs = measure(args, args.model, alone(PROSE), small_model(args), temperature=1.5)
    yield speeds(f"Prose at temperature 1.5, {args.model}, drafted by {args.drafter}", pairs)


def random_mtp(args: argparse.Namespace) -> Iterator[Row]:
    pairs = measure(args, args.hybrid, alone(PROSE), {"spec_type": "draft-mtp"}, ignore_eos=True)
    yield speeds(f"An MTP block with random weights, {args.hybrid}", pairs)


def streams(args: argparse.Namespace) -> Iterator[Row]:
    jobs = [[task, *PROSE[index :: len(CODE)]] for index, task in enumerate(CODE)]
    for name, drafts in ("the defaults", {}), (f"drafted by {args.drafter}", small_model(args)):
        yield speeds(f"Four streams, one of them code, {args.model}, {name}", measure(args, args.model, jobs, drafts))


def verify(args: argparse.Namespace) -> Iterator[Row]:
    """A bias makes the model repeat its prompt's one token, so n-grams supply three drafts a step at no cost."""
    drafts = {"spec_type": "ngram-simple", "spec_ngram_size_m": 3, "spec_ngram_n_min": 3}
    jobs = [[[100] * length] for length in range(32, 39)]
    pairs = measure(args, args.large, jobs, drafts, logit_bias={100: 1e4}, temperature=0, max_tokens=33)
    rows = mean(1 + run.replies[0].timings.draft_n / run.steps for _, run in pairs)
    one, four = ([1000 * run.decoding_seconds / run.steps for run in side] for side in zip(*pairs, strict=True))
    ratios = [more / less for less, more in zip(one, four, strict=True)]
    times = f"{median(four):.0f} against {median(one):.0f} ms a step"
    yield (
        f"The cost of a step of {rows:.1f} rows against one, {args.large}",
        spread(ratios),
        "",
        times,
        acceptance(pairs),
    )


def context(args: argparse.Namespace) -> Iterator[Row]:
    """The length is fixed, or random weights would soon have drafts turned off."""
    drafts = {"spec_type": "ngram-map-k4v,draft-mtp", "spec_draft_n_max": 3}
    pairs = small_and_large(model_path(args.hybrid), 8 * args.passes, threads=args.threads, **drafts)
    yield speeds(f"`-c 196608` against `-c 8192`, both with n-grams and three MTP drafts, {args.hybrid}", pairs)


ROWS = {row.__name__: row for row in (rewrite, code, prose, hot_prose, random_mtp, streams, verify, context, control)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--model", default="1.7B-Q8_0", help="a GGUF file, or a name as in compare")
    parser.add_argument("--drafter", default="135M-Q8_0", help="a smaller model with its vocabulary")
    parser.add_argument("--hybrid", default="synthetic-0.8B-MTP-Q8_0", help="a model with an MTP block")
    parser.add_argument("--large", default="synthetic-27B-8L-Q8_0", help="the model whose steps are timed")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--passes", type=int, default=2, help="over each row's prompts")
    parser.add_argument("--tokens", type=int, default=80, help="in a reply; code has twice, a file eight times as many")
    args = parser.parse_args()
    for name in set(args.rows) - set(ROWS):
        parser.error(f"{name} is not one of {', '.join(ROWS)}")

    print(f"{processor()}, {args.threads} threads, the median ratio and its range\n")
    print("| What | Decoding | With the prompt | Tokens a second | Accepted |\n" + "|---" * 5 + "|", flush=True)
    for name in args.rows:
        for row in ROWS[name](args):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()

"""The scoreboard as a table and a chart."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.scoreboard.scores import Score
from benchmarks.turns import spread

DOCS = Path(__file__).parents[2] / "docs"
HEAD = "| Test | Model | jinfer | llama.cpp | Ratio | Target | Met | Note |\n" + "|---" * 8 + "|"
_BEGIN = "<!-- benchmarks/compare --write begins here -->"
_END = "<!-- and ends here -->"


def line(score: Score) -> str:
    ratio = spread(score.ratios) if score.ratios else ""
    verdict = {True: "yes", False: "**no**"}.get(score.is_met, "")
    cells = score.test, score.subject, score.ours, score.theirs, ratio, score.target, verdict, score.note
    return f"| {' | '.join(cells)} |"


def write(conditions: str, scores: Sequence[Score], docs: Path = DOCS) -> None:
    tests = list(dict.fromkeys(score.test for score in scores))
    scores = sorted(scores, key=lambda score: (not score.ratios, tests.index(score.test)))
    draw([score for score in scores if score.ratios], docs / "scoreboard.svg")
    before, rest = (docs / "performance.md").read_text().split(_BEGIN)
    chart = "![jinfer's speed over llama.cpp's, for each row of the table](scoreboard.svg)"
    parts = _BEGIN, conditions, chart, "\n".join([HEAD, *map(line, scores)]), _END
    (docs / "performance.md").write_text(before + "\n\n".join(parts) + rest.split(_END)[1])


def draw(scores: Sequence[Score], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.25 * len(scores)), layout="constrained")
    axes = figure.subplots()
    for y, score in enumerate(scores):
        ratio = median(score.ratios)
        low = min(score.ratios)
        high = max(score.ratios)
        colour = "#e69f00" if score.is_met is False else "#56b4e9"
        axes.barh(y, ratio, xerr=[[ratio - low], [high - ratio]], color=colour, ecolor="#666666")
        axes.annotate(f"{ratio:.2f}", (0, y), (4, -1), textcoords="offset points", va="center")
        if score.least_ratio:
            axes.vlines(score.least_ratio, y - 0.5, y + 0.5, color="black")
    axes.axvline(1, color="#666666", linestyle=":")
    axes.set_yticks(range(len(scores)), [f"{score.test}, {score.subject}" for score in scores])
    axes.set(
        ylim=(len(scores) - 0.4, -0.6), xlabel="Times llama.cpp's speed. A black mark is the target; orange misses it."
    )
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jinfer"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})

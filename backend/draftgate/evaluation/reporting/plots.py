"""An evaluation's plots. Each verifier has one colour throughout, and a hollow marker means L = 0."""

from collections import defaultdict
from collections.abc import Callable
from itertools import cycle, zip_longest
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from draftgate.base.reporting import png
from draftgate.evaluation.estimates import Estimate
from draftgate.evaluation.reporting.summary import SettingSummary, TaskSummary
from draftgate.evaluation.sweep import DRAFT, LOSSLESS, TARGET

_VERIFIERS = ("lossy", "bild", "cascade", "fsd", "fly", "mars", "pad", "bounded")
_COLOURS = {name: f"C{index}" for index, name in enumerate(_VERIFIERS)}
_MARKERS = "sD^vPX<>"


def trade_off(task: TaskSummary, measure: str) -> bytes:
    """Plot quality against tokens a round and against speedup, and the correction's gain against L."""
    prr = task.has_prr(measure)
    unit = "PRR" if prr else "Raw score"
    lengths = sorted({row.setting.strict_tokens for row in task.rows} - {0})
    markers = {0: "o", **dict(zip(lengths, cycle(_MARKERS)))}

    def quality(row: SettingSummary) -> Estimate | None:
        return row.quality[measure].prr if prr else row.quality[measure].score

    def gain(row: SettingSummary) -> Estimate | None:
        return row.quality[measure].prr_gain if prr else row.quality[measure].gain

    timed, gains = bool(task.timing), any(map(gain, task.rows))
    figure = Figure(figsize=(11, 4.1), layout="constrained")
    panels = iter(figure.subplots(1, 1 + timed + gains, squeeze=False)[0])
    axes = next(panels)
    _against(axes, task, lambda row: row.tokens_per_round, quality, markers)
    axes.set(xlabel="Tokens a round", ylabel=unit)
    if prr:
        _score_scale(axes, task, measure)
    if timed:
        axes = next(panels)
        _against(axes, task, lambda row: row.speedup, quality, markers)
        axes.set(xlabel="Speedup over the target alone", ylabel=unit)
    if gains:
        axes = next(panels)
        _gains(axes, task, gain)
        axes.set(xlabel="Strict tokens, L", xticks=[0, *lengths])
        axes.set_ylabel(f"Gain in {'PRR' if prr else 'raw score'} over L = 0")

    keys = [Line2D([], [], color=_colour(name), label=name) for name in _verifiers(task)]
    keys += [
        Line2D([], [], label=f"L = {length}", **_point("grey", marker, length))
        for length, marker in markers.items()
        if any(row.setting.lossy and row.setting.strict_tokens == length for row in task.rows)
    ]
    keys.append(Line2D([], [], label="lossless", markersize=10, **_point("black", "*", 1)))
    figure.legend(handles=keys, loc="outside lower center", ncols=11, frameon=False, fontsize=9)
    return _finished(figure, task, f"{task.heading.task}: {measure}")


def diagnostics(task: TaskSummary) -> bytes:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    left, *right = figure.subplots(1, 1 + bool(task.sensitivity), squeeze=False)[0]
    lines: dict[tuple[str, int], list[list[float]]] = defaultdict(list)
    for row in (row for row in task.rows if row.setting.lossy):
        length = row.setting.strict_tokens
        lines["" if length else row.setting.verifier, length].append(row.deviation)
    dashes = cycle(["--", ":", "-."])
    for (verifier, length), curves in sorted(lines.items(), key=lambda line: line[0][::-1]):
        means = [fmean(x for x in column if x is not None) for column in zip_longest(*curves)]
        style: dict[str, Any] = {"color": _colour(verifier), "label": f"{verifier}, L = 0"}
        if length:
            style = {"color": "black", "linestyle": next(dashes), "label": f"all, L = {length}"}
        left.plot(range(1, len(means) + 1), means, linewidth=1.2, **style)
    sampled = task.heading.conditions.temperature > 0
    left.set_ylabel("Share of relaxed tokens" if sampled else "Deviation from the target (TV)")
    if lines:
        left.legend(fontsize=8, ncols=2, frameon=False)
    for axes in right:
        known = [(each.position, each.loss) for each in task.sensitivity if each.loss]
        _with_intervals(axes, known, color="C3", label="Score lost where the draft's token differs")
        shares = [(each.position, each.differing / each.answers) for each in task.sensitivity]
        axes.plot(*zip(*shares, strict=True), "k:", label="Share of answers where it differs")
        axes.set_ylabel("Sensitivity")
        axes.legend(fontsize=8, frameon=False)
    for axes in figure.axes:
        axes.set_xlabel("Position in the answer")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _finished(figure, task, f"{task.heading.task}: by position")


def _against(
    axes: Axes,
    task: TaskSummary,
    x: Callable[[SettingSummary], Estimate | None],
    y: Callable[[SettingSummary], Estimate | None],
    markers: dict[int, str],
) -> None:
    axes.margins(x=0.08)  # room for the last point's label
    points = {}
    for row in task.rows:
        across, up = x(row), y(row)
        if up and row.setting in (TARGET, DRAFT):
            axes.axhline(up.value, color="grey", linestyle="--", linewidth=0.8)
            place: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "bottom"}
            axes.text(1, up.value, str(row.setting), ha="right", color="grey", size=8, **place)
        elif across and up:
            points[row.setting] = across.value, up.value
            if up.low is not None and up.high is not None:
                axes.vlines(across.value, up.low, up.high, _colour(row.setting.verifier), alpha=0.2)
    named = set()
    for setting, point in points.items():
        colour, length = _colour(setting.verifier), setting.strict_tokens
        if setting == LOSSLESS:
            axes.plot(*point, "k*", markersize=10)
            continue
        axes.plot(*point, **_point(colour, markers[length], length))
        if setting.bare not in named:
            named.add(setting.bare)
            values = ", ".join(str(value) for _, value in setting.parameters)
            axes.annotate(values, point, (5, 3), textcoords="offset points", color=colour, size=7)
        if length and setting.bare in points:
            ends = zip(points[setting.bare], point, strict=True)
            axes.plot(*ends, color=colour, linewidth=0.8, alpha=0.5)


def _score_scale(axes: Axes, task: TaskSummary, measure: str) -> None:
    """Add an axis on the right that gives the raw score for each PRR."""
    scores = {row.setting: each.value for row in task.rows if (each := row.quality[measure].score)}
    floor, lead = scores[DRAFT], scores[TARGET] - scores[DRAFT]
    # Each row's PRR is computed on its own prompts, so one scale fits only rows that share them.
    if len({row.prompts for row in task.rows}) == 1 and lead > 0:
        ways = (lambda prr: floor + lead * prr), (lambda score: (score - floor) / lead)
        axes.secondary_yaxis("right", ways, ylabel=f"Score: {measure}")


def _gains(
    axes: Axes, task: TaskSummary, gain: Callable[[SettingSummary], Estimate | None]
) -> None:
    lines: dict[tuple[str, str, str], list[tuple[float, Estimate]]] = defaultdict(list)
    for row in task.rows:
        if found := gain(row):
            setting = row.setting
            name = setting.verifier, setting.rule_name, setting.correction_name
            lines[name].append((setting.strict_tokens, found))
    for index, ((verifier, _, shape), points) in enumerate(lines.items()):
        aside = 0.3 * (index / len(lines) - 0.5)  # so that the intervals do not hide each other
        spread = [(0.0, Estimate(value=0)), *((length + aside, each) for length, each in points)]
        _with_intervals(axes, spread, color=_colour(verifier), linestyle=":" if shape else "-")
    if any(shape for _, _, shape in lines):
        axes.set_title("Dotted: another schedule, or re-armed", fontsize=8)


def _with_intervals(axes: Axes, points: list[Any], **style: Any) -> None:
    axes.plot([x for x, _ in points], [each.value for _, each in points], marker=".", **style)
    for x, each in points:
        if each.low is not None:
            axes.vlines(x, each.low, each.high, color=style["color"], linewidth=0.8, alpha=0.5)


def _point(colour: str, marker: str, length: int) -> dict[str, Any]:
    face = colour if length else "white"
    return {"color": colour, "marker": marker, "markerfacecolor": face, "linestyle": ""}


def _colour(verifier: str) -> str:
    return _COLOURS.get(verifier, "black")


def _verifiers(task: TaskSummary) -> list[str]:
    return list(dict.fromkeys(row.setting.verifier for row in task.rows if row.setting.lossy))


def _finished(figure: Figure, task: TaskSummary, title: str) -> bytes:
    figure.suptitle(title + ". Synthetic acceptance: random weights" * task.synthetic, fontsize=11)
    for axes in figure.axes:
        axes.grid(alpha=0.25)
    return png(figure)

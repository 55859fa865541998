"""Writes a sweep as JSON, CSV, a plot, and one page that needs nothing else."""

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from draftgate.base.files import write_files
from draftgate.base.reporting import csv_bytes, plot_style, png
from draftgate_load.results import METRICS, PERCENTILES, Cell, Results
from draftgate_load.workload import BASELINE

_TEMPLATES = Environment(loader=PackageLoader("draftgate_load", "."), autoescape=True)


def write_report(results: Results, folder: Path) -> None:
    with plot_style():
        speedup, latency = _speedup_plot(results), _latency_plot(results)
    page = _TEMPLATES.get_template("report.html").render(
        results=results,
        metrics=METRICS,
        percentiles=PERCENTILES,
        speedup=base64.b64encode(speedup).decode(),
        latency=base64.b64encode(latency).decode(),
    )
    files = {
        "results.json": results.model_dump_json(indent=2).encode(),
        "results.csv": _table(results),
        "speedup.png": speedup,
        "report.html": page.encode(),
    }
    write_files(folder, files)


def _table(results: Results) -> bytes:
    rows = []
    for cell in results.cells:
        row = cell.model_dump(
            exclude={"milliseconds", "speedup_interval", "repeats", "drafted_nothing"}
        )
        row["synthetic_acceptance"] = results.synthetic_acceptance
        for metric in METRICS:
            row |= {
                f"{metric}_{name}_ms": cell.milliseconds.get(metric, {}).get(name)
                for name in PERCENTILES
            }
        row["speedup_low"], row["speedup_high"] = cell.speedup_interval or (None, None)
        rows.append(row | results.quantization | {"drafted_nothing": cell.drafted_nothing})
    return csv_bytes(rows)


def _speedup_plot(results: Results) -> bytes:
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    _lines(left, results, "Speedup over the target alone", lambda cell: cell.speedup)
    _lines(right, results, "Output tokens a second", lambda cell: cell.tokens_per_second)
    return _finished(figure, results)


def _latency_plot(results: Results) -> bytes:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, (metric, title) in zip(
        figure.subplots(1, len(METRICS)), METRICS.items(), strict=True
    ):

        def p95(cell: Cell, metric: str = metric) -> float | None:
            return cell.milliseconds.get(metric, {}).get("p95")

        _lines(axes, results, f"{title}, p95, ms", p95)
    return _finished(figure, results)


def _lines(axes: Axes, results: Results, title: str, value: Callable[[Cell], float | None]) -> None:
    for setting in results.settings:
        points = [
            (cell.load, found)
            for cell in results.series(setting)
            if (found := value(cell)) is not None
        ]
        style: dict[str, Any] = {"color": "black", "linestyle": "--"} if setting == BASELINE else {}
        axes.plot(
            [x for x, _ in points],
            [y for _, y in points],
            marker="o",
            markersize=4,
            label=setting,
            **style,
        )
    loads = sorted({cell.load for cell in results.cells})
    axes.set(xscale="log", xlabel=results.load_unit.capitalize(), ylim=(0, None))
    axes.set_title(title, fontsize=10)
    axes.set_xticks(loads, [f"{load:g}" for load in loads])
    axes.minorticks_off()
    axes.grid(alpha=0.25)


def _finished(figure: Figure, results: Results) -> bytes:
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=5,
        frameon=False,
    )
    if results.synthetic_acceptance:
        figure.suptitle("Synthetic acceptance: random weights", fontsize=10)
    return png(figure)

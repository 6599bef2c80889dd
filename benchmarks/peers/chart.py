"""Draws the README's chart from the benchmark's results."""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .loaders import LOADERS
from .report import number, values

_PANELS = {
    "jpeg-8": ("JPEG sweep", "samples/s"),
    "large-8": ("Ready 9.6 MB batches", "batches/s"),
    "small-8": ("Ready 16 KiB batches", "batches/s"),
}
_OURS, _THEIRS, _INK = "#d9622b", "#b4bcc6", "#24292f"
_STYLE = {
    "font.size": 10,
    "text.color": _INK,
    "ytick.labelcolor": _INK,
    "svg.hashsalt": "potluck",  # The same results give the same file.
}


def _panel(axes, names, cases, title, unit):
    longest = max(rate for case in cases.values() for rate in values(case, "rate"))
    for row, name in enumerate(names):
        if not (rates := values(cases.get(name, {"runs": []}), "rate")):
            axes.text(0, row, " not measured", va="center")
            continue
        median, is_ours = statistics.median(rates), name == "potluck"
        axes.barh(row, median, height=0.68, color=_OURS if is_ours else _THEIRS)
        axes.plot([min(rates), max(rates)], [row, row], color=_INK, linewidth=0.8)
        weight = "bold" if is_ours else "normal"
        axes.text(max(rates) + 0.03 * longest, row, number(median), va="center", weight=weight)
    axes.set_title(f"{title}\n{unit}", loc="left", fontsize=10)
    axes.set(xlim=(0, 1.4 * longest), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(_THEIRS)


def draw(results, path):
    workloads = results["workloads"]
    names = list(workloads["jpeg-8"])
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 3.1), layout="constrained")
        panels = figure.subplots(1, len(_PANELS), sharey=True)
        for axes, (name, labels) in zip(panels, _PANELS.items(), strict=True):
            _panel(axes, names, workloads[name], *labels)
        panels[0].set_yticks(range(len(names)), [LOADERS[name].title for name in names])
        panels[0].invert_yaxis()
        figure.supxlabel(
            f"Eight trainers together, on {results['cores']} cores. "
            f"Median and range of {results['repeats']} runs.",
            fontsize=9,
        )
        figure.savefig(path, dpi=130, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.peers.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the benchmark's results.json")
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    for name in _PANELS:
        if not any(case["runs"] for case in results["workloads"].get(name, {}).values()):
            parser.error(f"{options.results} has no runs of {name}")
    draw(results, options.chart)


if __name__ == "__main__":
    main()

"""Draws the README's chart from the results of `images.py` and of `peers`."""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .peers.loaders import LOADERS
from .peers.report import number, values

_OURS, _THEIRS, _INK = "#d9622b", "#b4bcc6", "#24292f"
_STYLE = {
    "font.size": 10,
    "text.color": _INK,
    "ytick.labelcolor": _INK,
    "svg.hashsalt": "potluck",  # The same results give the same file.
}


def _panel(axes, title, rates_by_name):
    ranked = sorted(rates_by_name.items(), key=lambda item: -statistics.median(item[1]))
    longest = max(map(max, rates_by_name.values()))
    for row, (name, rates) in enumerate(ranked):
        median, is_ours = statistics.median(rates), name.startswith("Potluck")
        axes.barh(row, median, height=0.68, color=_OURS if is_ours else _THEIRS)
        axes.plot([min(rates), max(rates)], [row, row], color=_INK, linewidth=0.8)
        weight = "bold" if is_ours else "normal"
        axes.text(max(rates) + 0.03 * longest, row, number(median), va="center", weight=weight)
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_yticks(range(len(ranked)), [name.replace(", ", ",\n") for name, _ in ranked])
    axes.set(xlim=(0, 1.45 * longest), xticks=[], ylim=(max(len(ranked), 6) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(images, peers, path):
    sweep = {
        LOADERS[name].title: values(case, "rate")
        for name, case in peers["workloads"]["jpeg-8"].items()
        if case["runs"]
    }
    panels = {
        "One job\nImageNet's recipe": images["classic"],
        "Eight jobs\nImageNet's recipe": images["sharing"],
        "Eight jobs that share\nOpenCV's crops, as bytes": sweep,
    }
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(11, 3.4), layout="constrained")
        for axes, panel in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
            _panel(axes, *panel)
        figure.supxlabel(
            f"Images a second, for all jobs together, on {peers['cores']} CPU cores. "
            f"Median and range of {peers['repeats']} runs.",
            fontsize=9,
        )
        figure.savefig(path, dpi=130, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the folder of images.json and results.json")
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    try:
        files = (options.results / name for name in ("images.json", "results.json"))
        draw(*(json.loads(file.read_text()) for file in files), options.chart)
    except (FileNotFoundError, KeyError) as missing:
        parser.error(f"the results are not whole, so run `make bench`: {missing}")


if __name__ == "__main__":
    main()

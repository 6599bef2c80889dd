"""Turns results into Markdown tables."""

import statistics

from potluck._commands.demo.display import table

from .loaders import LOADERS
from .workloads import WORKLOADS

_COLUMNS = {
    "rate": "{items}/s",
    "cpu_us": "CPU µs per {item}",
    "memory_mib": "memory, MiB",
    "hub_us": "hub's CPU µs per batch",
    "pause_ms": "pause, ms",
    "first_batch_s": "first batch, s",
    "work": "work over the ideal",
    "unshared_work": "the same if nothing were shared",
    "inexact": "inexact passes",
    "idle_percent": "per cent of one core",
}


def values(case, figure):
    return [run[figure] for run in case["runs"] if figure in run]


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _spread(figures):
    if not figures:
        return ""
    median = number(statistics.median(figures))
    if min(figures) == max(figures):
        return median
    return f"{median} ({number(min(figures))} to {number(max(figures))})"


def _title(name):
    return LOADERS[name].title if name in LOADERS else name


def _workload_table(name, cases):
    jobs = WORKLOADS[name].cases
    is_ready_made = next(iter(jobs.values())).is_ready_made
    item, items = ("batch", "batches") if is_ready_made else ("sample", "samples")
    shown = [
        figure
        for figure in _COLUMNS
        if any(values(case, figure) for case in cases.values())
        and (figure != "hub_us" or name == "hub")
    ]
    rows = [["", "setting", *(_COLUMNS[figure].format(item=item, items=items) for figure in shown)]]
    for key, case in cases.items():
        meaning = LOADERS[jobs[key].loader].setting
        setting = "failed" if "error" in case else meaning and f"{meaning}: {case['setting']}"
        rows.append([_title(key), setting, *(_spread(values(case, each)) for each in shown)])
    return f"### {WORKLOADS[name].title}\n\n{table(rows)}"


def _target_row(target, cases):
    """None unless every case that it names was measured: a missing peer may be the best."""
    if not all(key in cases and cases[key]["runs"] for key in (target.of, *target.over)):
        return None
    title, figures = target.title, values(cases[target.of], target.figure)
    if target.over:
        best = max(
            target.over, key=lambda key: statistics.median(values(cases[key], "rate") or [0])
        )
        title += f": {_title(best)}" if len(target.over) > 1 else ""
        theirs = values(cases[best], target.figure)
        figures = [ours / other for ours, other in zip(figures, theirs, strict=True)]
    if target.at_least is not None:
        bound, is_met = f"≥ {target.at_least}", statistics.median(figures) >= target.at_least
    else:
        # A bound of zero is a promise, which every run must keep.
        typical = statistics.median(figures) if target.at_most else max(figures)
        bound, is_met = f"≤ {target.at_most}", typical <= target.at_most
    return [title, _spread(figures), bound, "met" if is_met else "missed"]


def markdown(results):
    rows = [["workload", "figure", "measured", "target", ""]]
    for name, cases in results["workloads"].items():
        for target in WORKLOADS[name].targets:
            row = _target_row(target, cases) or [target.title, "", "", "not measured"]
            rows.append([name, *row])
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    heading = (
        f"Median (range) of {results['repeats']} runs of {results['seconds']:g} s, all trainers "
        f"together, on {results['cores']} cores of {results['cpu']}. {versions}."
    )
    tables = [_workload_table(name, cases) for name, cases in results["workloads"].items()]
    return "\n\n".join([heading, *tables, f"### Targets\n\n{table(rows)}"]) + "\n"

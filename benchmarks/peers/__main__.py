"""Runs Potluck beside its peers, interleaved, and reports each figure against its target."""

import argparse
import importlib.metadata
import json
import re
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from potluck._commands.demo.photos import cut_jpegs

from . import report
from .crew import RunFailed
from .hosts import Hosts
from .isolation import confine
from .job import CORES
from .loaders import LOADERS
from .workloads import WORKLOADS

_IMAGES = 4000
_TRIAL_SECONDS = 1.5
_PACKAGES = ("potluck", "torch", "tensorflow_cpu", "tensorsocket", "ray")


def _names(known):
    def names(text):
        chosen = [name.strip().lower() for name in text.split(",")]
        if unknown := [name for name in chosen if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return chosen

    return {"type": names, "default": list(known), "help": f"some of {','.join(known)}"}


def _positive(kind):
    def positive(text):
        if not 0 < kind(text) <= 100:
            raise argparse.ArgumentTypeError("must be above 0 and at most 100")
        return kind(text)

    return positive


def _options():
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--only", metavar="WORKLOADS", **_names(WORKLOADS))
    parser.add_argument("--loaders", **_names(LOADERS))
    parser.add_argument("--seconds", type=_positive(float), default=3, help="of each window")
    parser.add_argument("--repeats", type=_positive(int), default=3)
    parser.add_argument("--workers", type=int, help="for Potluck and torch, in place of tuning")
    parser.add_argument(
        "--out", type=Path, default=Path("target/bench"), help="the folder for images and results"
    )
    return parser.parse_args()


def _jpegs(out):
    """Made once, and kept for later runs."""
    folder = out.resolve() / "jpegs"
    if not folder.exists():
        unfinished = Path(tempfile.mkdtemp(dir=out))
        list(cut_jpegs(unfinished, _IMAGES))
        unfinished.rename(folder)
    for path in folder.glob("*/*.jpg"):
        path.read_bytes()  # Into the page cache, or the first loader would pay for the disk.
    return folder


def _run(hosts, name, job):
    began = time.monotonic()
    figures = hosts.run(WORKLOADS[name].method, job)
    shown = ", ".join(f"{figure} {report.number(value)}" for figure, value in figures.items())
    label = f"{name}, {job.trainers} x {job.loader} at {job.setting}"
    label += "" if job.settles else " (trial)"
    print(f"{label}: {shown} [{time.monotonic() - began:.0f} s]", file=sys.stderr)
    return figures


def _tune(hosts, name, job, workers):
    """The fastest setting in short trials, which do not count as runs."""
    if workers is not None and job.loader in ("potluck", "torch"):
        return {"setting": workers}
    fixed = WORKLOADS[name].setting
    candidates = LOADERS[job.loader].candidates(job) if fixed is None else [fixed]
    if len(candidates) == 1:
        return {"setting": candidates[0]}
    trial = replace(job, seconds=min(job.seconds, _TRIAL_SECONDS), settles=False)
    rates = {each: _run(hosts, name, replace(trial, setting=each))["rate"] for each in candidates}
    return {"setting": max(rates, key=rates.get), "trials": rates}


def _compare(hosts, name, options, images):
    jobs = {
        key: replace(job, seconds=options.seconds, images=images)
        for key, job in WORKLOADS[name].cases.items()
        if job.loader in options.loaders or job.loader.removesuffix("-remote") in options.loaders
    }
    cases = {key: {"runs": []} for key in jobs}
    for repeat in range(options.repeats):
        for key in reversed(jobs) if repeat % 2 else jobs:
            case = cases[key]
            if "error" in case:
                continue
            try:
                if "setting" not in case:
                    case |= _tune(hosts, name, jobs[key], options.workers)
                case["runs"].append(_run(hosts, name, replace(jobs[key], setting=case["setting"])))
            except RunFailed as error:
                print(f"{name}, {key} failed: {error}", file=sys.stderr)
                case |= {"runs": [], "error": str(error).splitlines()[0]}
    return cases


def _setup(options):
    installed = {each.name.replace("-", "_"): each for each in importlib.metadata.distributions()}
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else "an unnamed CPU",
        "cores": CORES,
        "versions": {name: installed[name].version for name in _PACKAGES if name in installed},
        "seconds": options.seconds,
        "repeats": options.repeats,
    }


def main():
    options = _options()
    confine()
    options.out.mkdir(parents=True, exist_ok=True)
    images = _jpegs(options.out)
    results = _setup(options) | {"workloads": {}}
    with Hosts() as hosts:
        for name in options.only:
            if cases := _compare(hosts, name, options, images):
                results["workloads"][name] = cases
            (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    text = report.markdown(results)
    (options.out / "results.md").write_text(text, encoding="utf-8")
    print(text)
    if any("error" in case for cases in results["workloads"].values() for case in cases.values()):
        sys.exit("some runs failed")


if __name__ == "__main__":
    main()

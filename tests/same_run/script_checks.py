"""Compares what a script saw under Potluck with what it saw under torch."""

import itertools
from collections import defaultdict, namedtuple

from script_datasets import Stamped

Row = namedtuple("Row", [*Stamped.COLUMNS, "batch", "edits"])


def differences(script, expected, actual):
    """Yields each broken promise in words."""
    for (number, rank), seen in actual.items():
        job, oracle = script.jobs[number], expected[number, rank]
        is_in_process = job.way == "run" and not any(loader.workers for loader in job.loaders)
        check = _in_bits if not script.share or is_in_process else _in_passes
        yield from (f"job {number} rank {rank}, {it}" for it in check(job, oracle, seen))
    for number in range(len(script.jobs)) if script.share else ():
        yield from _in_freshness(number, _stamps(expected, number), _stamps(actual, number))


def have_shared(script, expected, actual):
    """Jobs with one seed have the same stamps without sharing, so those prove nothing."""

    def have_any_in_common(run, pair):
        return set.intersection(*({*itertools.chain(*_stamps(run, it).values())} for it in pair))

    pairs = itertools.combinations(range(len(script.jobs)), 2)
    return any(
        have_any_in_common(actual, it) and not have_any_in_common(expected, it) for it in pairs
    )


def _name(source):
    return "the trainer's draws" if source is None else "loader {} pass {}".format(*source)


def _versus(expected, actual):
    return f"\n  torch:   {expected}\n  Potluck: {actual}"


def _in_bits(_, expected, actual):
    for position, (theirs, ours) in enumerate(itertools.zip_longest(expected, actual)):
        if theirs == ours:
            continue
        if not theirs or not ours or (theirs.step, theirs.source) != (ours.step, ours.source):
            yield f"a pass has another length:{_versus(theirs, ours)}"
            return
        count = sum(it.source == ours.source for it in expected[:position])
        where, values = f"step {ours.step}, {_name(ours.source)}", (theirs.value, ours.value)
        if all(isinstance(it, dict) for it in values):
            names = [it for it in values[0] | values[1] if values[0].get(it) != values[1].get(it)]
            values = [{name: it[name] for name in names if name in it} for it in values]
        yield f"{where}, number {count} differs:{_versus(*values)}"
        return


def _passes(seen):
    passes = defaultdict(list)
    for it in seen:
        rows = passes[it.source]
        batch = rows[-1].batch + 1 if rows else 0
        rows += [Row(*row, batch, it.edits) for row in it.value[1]]
    return passes


def _is_order_free(job, loader):
    if loader.order not in ("shuffle", "random") or loader.has_own_seed:
        return False
    return job.way == "class" or all(step.action != "seed" for step in job.steps)


def _indices(rows):
    return [row.index for row in rows]


def _in_passes(job, expected, actual):
    """Sharing changes only what the script left to chance."""
    expected, actual = _passes(expected), _passes(actual)
    fixed = [it for it in expected if not _is_order_free(job, job.loaders[it[0]])]
    for a, b in itertools.combinations(fixed, 2):
        is_aligned = a[1] == b[1] and _indices(expected[a]) == _indices(expected[b])
        if is_aligned and _indices(actual[a]) != _indices(actual[b]):
            yield f"{_name(a)} and {_name(b)} are aligned only under torch"
    for source in sorted({*expected, *actual}):
        found = _in_pass(job.loaders[source[0]], source in fixed, expected[source], actual[source])
        yield from (f"{_name(source)}: {it}" for it in found)


def _in_pass(loader, is_fixed, expected, actual):
    own = set(loader.indices)
    sizes = [
        [len(list(batch)) for _, batch in itertools.groupby(rows, lambda row: row.batch)]
        for rows in (expected, actual)
    ]
    if sizes[0] != sizes[1]:
        yield f"the batches have other sizes:{_versus(*sizes)}"
        return
    orders = _indices(expected), _indices(actual)
    if is_fixed and orders[0] != orders[1]:
        at = [theirs == ours for theirs, ours in zip(*orders, strict=True)].index(False)
        yield f"the chosen order is lost at row {at}:{_versus(*(it[at : at + 8] for it in orders))}"
    # The sizes are torch's, so a whole pass that repeats no index has each of them once.
    if not is_fixed and len(own & {*_indices(actual)}) < len(actual):
        yield f"an index comes twice or is not the loader's: {sorted(_indices(actual))}"
    pairs = list(zip(expected, actual, strict=True))
    if leaked := [ours for ours in actual if ours.partner not in own]:
        yield f"a held-out sample has leaked into {leaked[0]}"
    # torch's persistent workers keep an old dataset and old labels, so newer ones are allowed.
    if wrong := [(a, b) for a, b in pairs if not a.level <= b.level <= b.edits]:
        yield f"the dataset is not as this job edited it:{_versus(*wrong[0])}"
    if stale := [(a, b) for a, b in pairs if b.label < a.label]:
        yield f"a label is stale:{_versus(*stale[0])}"


def _stamps(run, number):
    return {
        f"rank {rank} {_name(source)}": [row.stamp for row in rows]
        for (job, rank), seen in run.items()
        if job == number
        for source, rows in _passes(seen).items()
    }


def _repeats(stamps, a, b):
    these, those = stamps.get(a, []), stamps.get(b, [])
    return len(these) - len({*these}) if a == b else len({*these} & {*those})


def _in_freshness(number, expected, actual):
    """A job gets no prepared copy twice, unless torch gives it the same draws there."""
    for a, b in itertools.combinations_with_replacement(actual, 2):
        if (count := _repeats(actual, a, b)) and not _repeats(expected, a, b):
            yield f"job {number}: {count} stamps of {a} come again in {b}, and none under torch"

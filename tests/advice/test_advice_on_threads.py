"""Trials in threads are told when they share nothing, and share once each has a process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from advice_tools import ANY, MANY_HITS, Told, loader, sweep

from forked import in_step, together
from samples import assert_exact, rows_of

pytestmark = pytest.mark.lengthy

PROCESS = "run each trial in a process of its own"


def trial(meet, **options):
    """The hits and the rows of two passes."""
    with loader(**options) as made:
        passes = [[row for it in in_step(made, meet) for row in rows_of(it)] for _ in range(2)]
        return made.stats().hits, passes


def in_threads(options_of):
    """Returns the results of two trials, and all that they were told."""

    def job(*_):
        meet = threading.Barrier(2, timeout=60).wait
        with Told() as told, ThreadPoolExecutor(2) as threads:
            trials = list(threads.map(lambda n: trial(meet, **options_of(n)), range(2)))
        return trials, told.text

    return together(job, 1)[0]


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": False}, {"shuffle": False, "num_workers": 0}], ids=str
)
def test_trials_in_threads_share_once_each_has_a_process(options):
    trials, told = in_threads(lambda n: options)
    assert [hits for hits, _ in trials] == [0, 0]
    assert_exact([rows for _, passes in trials for rows in passes], 200)
    assert PROCESS in told and "sharing with" not in told
    assert sweep(lambda n: loader(**options), passes=1)[0] > MANY_HITS


def test_threads_with_one_seed_share_and_are_not_warned():
    trials, told = in_threads(lambda n: {"seed": 1})
    assert sum(hits for hits, _ in trials) > MANY_HITS and "share='s'" not in told


def test_threads_with_two_seeds_are_told_that_processes_are_not_enough():
    _, told = in_threads(lambda n: {"seed": n})
    assert f"{PROCESS}. Even then" in told and ANY in told


def test_two_loaders_in_one_thread_are_neither_said_to_share_nor_warned():
    with Told() as told, loader() as first, loader() as second:
        list(zip(first, second, strict=True))
    assert "with 1 other loader of this job and no other job yet" in told.text
    assert "thread" not in told.text.replace("multi-threaded", "")


@pytest.mark.slow
def test_optuna_with_n_jobs(tmp_path):
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    def study(name):
        storage = JournalStorage(JournalFileBackend(str(tmp_path / name)))
        return optuna.create_study(study_name=name, storage=storage, load_if_exists=True)

    def search(name, meet, jobs):
        def objective(it):
            return trial(meet, batch_size=it.suggest_categorical("batch_size", [8, 16]))[0]

        with Told() as told:
            study(name).optimize(objective, n_trials=jobs, n_jobs=jobs)
        return told.text

    [told] = together(lambda *_: search("threads", threading.Barrier(2, timeout=60).wait, 2), 1)
    assert PROCESS in told and [it.value for it in study("threads").trials] == [0, 0]
    told = together(lambda _, meet: search("processes", meet, 1))
    assert PROCESS not in "".join(told)
    assert sum(it.value for it in study("processes").trials) > MANY_HITS

"""Jobs as forked processes, for tests whose datasets are made on the spot."""

import contextlib
import gc
import multiprocessing
import random
import traceback
import warnings

import numpy as np
import torch

from potluck.errors import NotSharingWarning

_FORK = multiprocessing.get_context("fork")


def together(job, count=2):
    """Run `job(number, meet)` in each of `count` processes. `meet()` waits for all of them."""
    barrier, pipes = _FORK.Barrier(count), [_FORK.Pipe(duplex=False) for _ in range(count)]

    def run(number):
        # Collecting pytest's heap here takes so long that the other jobs give up on this one.
        gc.freeze()
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(number)
        torch.set_num_threads(1)
        try:
            answer = True, job(number, lambda: barrier.wait(60))
        except BaseException:
            barrier.abort()
            answer = False, traceback.format_exc()
        pipes[number][1].send(answer)

    processes = [_FORK.Process(target=run, args=(number,)) for number in range(count)]
    for process in processes:
        process.start()
    try:
        answers = [near.recv() for near, _ in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()
    errors = [answer for is_fine, answer in answers if not is_fine]
    assert not errors, "\n".join(errors)
    return [answer for _, answer in answers]


def in_step(loader, meet):
    """One pass, during which all the jobs are in their feeds."""
    batches = iter(loader)
    first = next(batches)
    meet()
    everything = [first, *batches]
    meet()
    return everything


def one_after_another(number, meet, count=2):
    """Yields once, when the jobs before this one have done what follows their own yield."""
    for turn in range(count):
        if turn == number:
            yield
        meet()


@contextlib.contextmanager
def noted(category=NotSharingWarning):
    """Yields a list, which afterwards holds the text of each warning of that category."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(it.message) for it in caught if issubclass(it.category, category)]

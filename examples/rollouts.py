"""Gymnasium rollouts feed two learners, and go on when a rollout worker is killed.

Under order="latest" each learner reads the shared stream at its own pace. Only the newest
samples (`window=`) are kept, so a learner that falls behind skips some, and never holds up the
other.

    python examples/rollouts.py
"""

import multiprocessing
import os
import signal
import time

import gymnasium
import numpy as np

from potluck import DataLoader


class Rollouts:
    """An endless stream of CartPole transitions under a random policy."""

    def __iter__(self):
        environment = gymnasium.make("CartPole-v1")
        state, _ = environment.reset()
        while True:
            action = environment.action_space.sample()
            following, _, fell, timed_out, _ = environment.step(action)
            yield np.append(state, action - 0.5), following, os.getpid()
            state = environment.reset()[0] if fell or timed_out else following


def learn(name, seconds_per_step, has_joined, may_stop):
    """Fit a linear model of the dynamics."""
    # The name is unique to this run, so that it never kills a worker of another run.
    share = f"cartpole-{multiprocessing.parent_process().pid}"
    loader = DataLoader(Rollouts(), 64, num_workers=1, share=share, order="latest", window="256KiB")
    weights, workers = np.zeros((5, 4)), set()
    for step, batch in enumerate(loader):
        inputs, targets, pids = (np.asarray(column) for column in batch)
        errors = inputs @ weights - targets
        weights -= 0.5 * inputs.T @ errors / len(inputs)
        workers.update(pids.tolist())
        time.sleep(seconds_per_step)
        if step == 0:
            has_joined.wait()
        if name == "fast" and step == 100:
            os.kill(pids[-1], signal.SIGKILL)
        if step == 600 or may_stop.is_set():
            break
    stats = loader.stats()
    print(
        f"{name}: read {stats.delivered}, skipped {stats.skipped}, shared {stats.hits}, "
        f"from {len(workers)} workers, error {np.mean(errors**2):.4f}",
        flush=True,
    )


if __name__ == "__main__":
    has_joined, may_stop = multiprocessing.Barrier(2), multiprocessing.Event()
    learners = [
        multiprocessing.Process(target=learn, args=(name, seconds, has_joined, may_stop))
        for name, seconds in (("fast", 0), ("slow", 0.05))
    ]
    for learner in learners:
        learner.start()
    learners[0].join()
    may_stop.set()
    learners[1].join()

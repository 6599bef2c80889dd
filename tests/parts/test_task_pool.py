import os
import subprocess
import sys
import threading
from concurrent.futures import Future

import pytest

from harness import require_namespaces
from potluck import TaskPool
from potluck.errors import InvalidArgument


def pool_of(tasks, finished, timeouts=None):
    """Task `n` runs on the unhashable worker `[n]`. Ready handles come back as equal copies."""

    def wait(handles, timeout):
        if timeouts is not None:
            timeouts.append(timeout)
        ready = [float(h) for h in handles if h in finished]
        return ready, [h for h in handles if h not in finished]

    pool = TaskPool(wait)
    for task in tasks:
        pool.add([task], task)
    return pool


def handles(results):
    return [handle for _, handle in results]


@pytest.mark.parametrize("method", [TaskPool.completed, TaskPool.completed_prefetch])
def test_only_finished_tasks_are_yielded(method):
    pool = pool_of([1, 2], {2})
    assert list(method(pool)) == [([2], 2)]
    assert pool.count == 1


@pytest.mark.parametrize(("options", "first"), [({}, 999), ({"max_yield": 500}, 500)])
def test_max_yield_leaves_the_rest_queued(options, first):
    pool = pool_of(range(1000), range(1000))
    assert handles(pool.completed_prefetch(**options)) == list(range(first))
    assert pool.count == 0
    assert handles(pool.completed_prefetch()) == list(range(first, 1000))


@pytest.mark.parametrize("first", [TaskPool.completed, TaskPool.completed_prefetch])
@pytest.mark.parametrize("second", [TaskPool.completed, TaskPool.completed_prefetch])
def test_a_consumer_that_raises_loses_only_the_item_in_its_hand(first, second):
    pool = pool_of(range(10), range(10))
    with pytest.raises(KeyError):
        for _ in first(pool):
            raise KeyError
    assert handles(second(pool)) == list(range(1, 10))


def test_reset_returns_the_tasks_of_lost_workers():
    pool = pool_of(range(10), range(6))
    assert handles(pool.completed_prefetch(max_yield=2)) == [0, 1]
    assert pool.reset_workers([n] for n in range(10) if n not in (4, 7)) == [([7], 7), ([4], 4)]
    assert handles(pool.completed_prefetch()) == [2, 3, 5]
    assert pool.count == 3


def test_blocking_waits_only_when_there_is_nothing_to_yield():
    timeouts = []
    assert list(pool_of([], {}, timeouts).completed_prefetch(blocking=True)) == []
    pool = pool_of(range(3), {0, 1}, timeouts)
    for expected in [[0], [1], []]:
        assert not any(timeouts)
        assert handles(pool.completed_prefetch(blocking=True, max_yield=1)) == expected
    assert max(timeouts) == 10


def test_the_first_of_a_list_of_handles_decides():
    pool, pair = TaskPool(), [Future(), Future()]
    pool.add("worker", pair)
    assert list(pool.completed()) == []
    pair[0].set_result(None)
    assert list(pool.completed()) == [("worker", pair)]


@pytest.mark.parametrize("end", [Future.cancel, lambda future: future.set_exception(KeyError())])
def test_failed_and_cancelled_futures_count_as_finished(end):
    pool, future = TaskPool(), Future()
    pool.add("worker", future)
    pool.add("worker", Future())
    threading.Timer(0.01, end, [future]).start()
    assert handles(pool.completed(blocking=True)) == [future]


def test_comparisons_may_raise_or_come_back_to_the_pool():
    pool = pool_of(range(3), {0})

    class Meddler:
        def __eq__(self, other):
            if other == [0]:
                list(pool.completed())
                pool.add([9], 9)
            return other == [1]

    class Broken:
        def __eq__(self, other):
            raise KeyError

    with pytest.raises(KeyError):
        pool.reset_workers([Broken()])
    assert pool.count == 3
    assert pool.reset_workers([Meddler()]) == [([2], 2)]
    assert pool.reset_workers([]) == [([1], 1), ([9], 9)]


@pytest.mark.parametrize("handle", [[], "text"])
def test_a_handle_that_cannot_finish_is_refused(handle):
    with pytest.raises(InvalidArgument):
        TaskPool().add("worker", handle)


RAY_SCRIPT = """
import sys
from concurrent.futures import Future
from potluck import TaskPool

pool = TaskPool()
pool.add("thread", Future())
assert list(pool.completed()) == [] and "ray" not in sys.modules

import ray
ray.init(address="local", num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=80 << 20)
failing = ray.remote(lambda: 1 / 0).remote()
endless = ray.remote(num_cpus=2)(lambda: None).remote()
for worker, handle in [("a", [failing, endless]), ("b", endless), ("c", failing)]:
    pool.add(worker, handle)
while not (results := list(pool.completed(blocking=True))):
    pass
assert results == [("a", [failing, endless]), ("c", failing)], results
assert pool.count == 2
ray.shutdown()
"""


@pytest.mark.lengthy
def test_ray_object_refs(tmp_path):
    require_namespaces("--net")
    # Without this file Ray asks cloud metadata addresses who its provider is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\nprovider: {type: local}\n")
    env = {**os.environ, "HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    subprocess.run([*isolated, sys.executable, "-c", RAY_SCRIPT], env=env, check=True, timeout=150)

import asyncio
import collections
import os

import numpy as np
import pytest
import torch
from model_bench import BLOCK, RAISE, rows, wait_until
from numpy.testing import assert_array_equal

from potluck.batching import SharedModel
from potluck.errors import Cancelled, InvalidArgument, Unavailable

pytestmark = pytest.mark.slow


def test_nested_arrays_keep_their_structure_and_types(bench):
    model = bench.model(lambda: lambda batch: batch)
    arrays = [
        np.arange(24.0).reshape(2, 3, 4).transpose(0, 2, 1),
        np.arange(4, dtype=">i2")[::2],
        np.array(["é", "text"]),
        np.array([True, False]),
        np.empty((2, 0)),
        np.random.default_rng(0).random((2, 1 << 21)),
    ]
    point = collections.namedtuple("Point", "x y")(arrays[0], None)
    result = model({"list": arrays, 3: (point,)})
    assert [(key, type(value)) for key, value in result.items()] == [("list", list), (3, tuple)]
    assert result[3][0].y is None
    for got, sent in zip([*result["list"], result[3][0].x], [*arrays, point.x], strict=True):
        assert_array_equal(got, sent, strict=True)


def test_tensors_arrive_and_return_as_tensors(bench):
    def load():
        weight = torch.ones((), requires_grad=True)
        return lambda batch: ([t.clone() for t in batch], batch[0] * weight, batch[0].numpy())

    kinds = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.bool]
    tensors = [torch.rand(4, 3, requires_grad=True).T.to(kind) for kind in kinds]
    copies, product, array = bench.model(load)(tensors)
    for got, sent in zip([*copies, product], [*tensors, tensors[0]], strict=True):
        assert got.dtype == sent.dtype and torch.equal(got.float(), sent.float())
    assert type(array) is np.ndarray


def test_both_sides_may_keep_and_change_what_they_get(bench):
    def load():
        kept = []

        def first_batch(batch):
            batch += 1
            kept.append(batch)
            return kept[0]

        return first_batch

    model, zeros = bench.model(load), rows(0, width=100_000)
    answers = [model(zeros)]
    answers[0] += 10
    answers += [model(zeros + n) for n in range(1, 5)]
    assert [set(answer[0]) for answer in [zeros, *answers]] == [{0}, {11}, {1}, {1}, {1}, {1}]


def test_concurrent_callers_get_exactly_their_own_rows(bench):
    model = bench.model(max_batch_size=8, max_enqueued_batches=3, allowed_batch_sizes=[4, 8])

    def call(n):
        batch = rows(*range(100 * n, 100 * n + 1 + n % 13), width=1 + n % 3)
        assert_array_equal(model(batch), batch * 2, strict=True)

    list(bench.threads.map(call, range(600)))
    assert {len(batch) for batch in bench.batches()} <= {4, 8}
    assert (model.stats()["calls"], len(bench.loads())) == (600, 1)


def test_calls_are_merged_split_and_padded(bench):
    model = bench.model(max_batch_size=4, allowed_batch_sizes=[1, 4])
    bench.occupy(model)
    small, large = bench.enqueue(model, rows(1, 2), rows(*range(10, 18)))
    assert model.stats()["queued_rows"] == 10
    bench.release()
    assert_array_equal(small.result(), rows(2, 4))
    assert_array_equal(large.result(), rows(*range(20, 36, 2)))
    assert bench.batches()[1:] == [[1, 2, 10, 11], [12, 13, 14, 15], [16, 17, 16, 16]]
    stats = model.stats()
    assert (stats["rows"], stats["padding_rows"]) == (11, 2)
    assert stats["batch_sizes"] == {1: 1, 2: 1, 4: 2}
    assert 0 < stats["p50_seconds"] <= stats["p99_seconds"]


def test_shapes_queue_separately_and_take_turns(bench):
    model = bench.model(max_batch_size=2)
    bench.occupy(model)
    narrow, wide = [rows(n) for n in (1, 2, 3, 4)], [rows(n, width=2) for n in (11, 12, 13)]
    futures = bench.enqueue(model, *narrow, *wide)
    bench.release()
    assert [future.result().shape[1] for future in futures] == [1] * 4 + [2] * 3
    assert bench.batches()[1:] == [[1, 2], [11, 12], [3, 4], [13]]


def test_a_batch_waits_only_while_someone_else_may_call(bench):
    model = bench.model(max_batch_size=2, batch_timeout=3600)
    assert_array_equal(model(rows(1)), rows(2))

    async def call_apart():
        first = asyncio.create_task(model.call_async(rows(2)))
        await asyncio.to_thread(wait_until, lambda: model.stats()["queued_calls"] == 1)
        await asyncio.gather(first, model.call_async(rows(3)))

    asyncio.run(call_apart())
    assert bench.batches() == [[1], [2, 3]]


def test_a_bad_input_fails_only_its_own_caller(bench):
    model = bench.model(max_batch_size=8)
    bench.occupy(model)
    inputs = [rows(1), rows(2), rows(3, RAISE, *range(9)), rows(4)]
    futures = bench.enqueue(model, *inputs)
    bench.release()
    error = futures[2].exception()
    assert isinstance(error, KeyError) and "in double" in str(error)
    assert [futures[n].result().item() for n in (0, 1, 3)] == [2, 4, 8]
    assert (model.stats()["failed_calls"], len(bench.loads())) == (1, 1)


def test_a_model_that_misbehaves_is_explained(bench):
    def load():
        class Unpicklable(Exception):
            def __reduce__(self):
                raise TypeError

        def throw(error):
            raise error

        return lambda batch: [
            lambda: batch[:1],
            lambda: batch.sum(),
            lambda: np.zeros((len(batch), len(batch))),
            lambda: throw(SystemExit(3)),
            lambda: throw(Unpicklable("odd")),
        ][batch[0]]()

    model = bench.model(load, max_batch_size=2)
    problems = ["1 rows for a batch of 2", "no batch axis", "differ in shape", "SystemExit", "odd"]
    for case, message in enumerate(problems):
        with pytest.raises(InvalidArgument if case < 3 else Exception, match=message):
            model(np.full(3, case))


def test_a_full_queue_is_retried_up_to_the_budget(bench):
    options = {"max_batch_size": 2, "max_enqueued_batches": 1}
    patient, hasty = bench.model(**options), bench.model(**options, retry_time=0.02)
    bench.occupy(patient)
    bench.enqueue(patient, rows(1, 2))
    with pytest.raises(Unavailable, match="room for 0 rows, not 1, even after retry_time=20ms"):
        hasty(rows(3))
    futures = [bench.threads.submit(patient, rows(n)) for n in range(8)]
    wait_until(lambda: patient.stats()["retries"] > 100)
    assert patient.stats()["queued_rows"] == 2
    bench.release()
    assert [future.result().item() for future in futures] == list(range(0, 16, 2))


def shared_memory_bytes(pid):
    paths = [entry.path for entry in os.scandir(f"/proc/{pid}/fd")]
    return sum(os.stat(path).st_size for path in paths if "memfd:" in os.readlink(path))


def test_memory_stays_bounded_under_a_flood_of_async_calls(bench):
    model = bench.model(max_batch_size=4, max_enqueued_batches=2)
    row = rows(3, width=1 << 13)

    async def call():
        return (await model.call_async(row)).sum()

    async def flood():
        return await asyncio.gather(*(call() for _ in range(2000)))

    assert set(asyncio.run(flood())) == {6 << 13}
    assert shared_memory_bytes(bench.loads()[0]) < 40 * row.nbytes


def test_async_calls_fail_and_are_cancelled_one_by_one(bench):
    model = bench.model(batch_timeout=0.01)

    async def scenario():
        blocked = asyncio.create_task(model.call_async(rows(BLOCK)))
        await asyncio.to_thread(wait_until, bench.batches)
        others = [asyncio.create_task(model.call_async(rows(n))) for n in (1, RAISE, 3)]
        blocked.cancel()
        bench.release()
        return await asyncio.gather(blocked, *others, return_exceptions=True)

    cancelled, first, failed, last = asyncio.run(scenario())
    assert isinstance(cancelled, asyncio.CancelledError) and isinstance(failed, KeyError)
    assert (first.item(), last.item()) == (2, 6)
    assert asyncio.run(model.call_async(rows(4))).item() == 8


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([1.0], "holds a float"),
        ([], "needs one batch size"),
        (np.zeros((0, 3)), r"\(0, 3\)"),
        ((np.zeros(2), np.zeros(3)), r"\(2,\), \(3,\)"),
        (np.array(1), "no batch axis"),
        (np.array([None]), "object"),
        ({1.5: np.zeros(1)}, "key 1.5"),
    ],
)
def test_bad_inputs_are_refused_before_loading(bench, inputs, message):
    model = bench.model()
    with pytest.raises(InvalidArgument, match=message):
        model(inputs)
    assert model.stats() is None


def test_oversized_and_late_calls_are_refused(bench):
    with bench.model(max_batch_size=2, split=False) as model:
        with pytest.raises(InvalidArgument, match="1 to 2 rows, not 3"):
            model(rows(1, 2, 3))
        assert model(rows(1)).item() == 2
    with pytest.raises(Cancelled):
        model(rows(1))


@pytest.mark.parametrize(
    "bad", [{"name": ""}, {"name": "\x1b[2J"}, {"load": 3}, {"retry_time": -1}, {"fingerprint": 3}]
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(InvalidArgument, match=next(iter(bad))):
        SharedModel(**{"name": "model", "load": dict, **bad})

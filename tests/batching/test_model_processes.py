import asyncio
import concurrent.futures
import functools
import importlib
import os
import signal
import socket
import sys
import threading
import time

import pytest
import torch
from model_bench import BLOCK, CRASH, RAISE, SLOW, is_running, load_doubler, rows, wait_until

from harness import stretched
from potluck.batching import _shared_model
from potluck.errors import Internal, InvalidArgument

pytestmark = pytest.mark.slow

# No `if __name__ == "__main__"`: the model's process must not run this again.
TRAINER = """
import multiprocessing, sys
import numpy as np
from potluck.batching import SharedModel

FACTOR = {factor}

def make_loader(offset):
    def load():
        pid = multiprocessing.current_process().pid
        return lambda batch: (batch * FACTOR + offset, np.full(len(batch), pid))
    return load

model = SharedModel("../a model", make_loader(1))
for line in sys.stdin:
    value, pid = model(np.array([int(line)]))
    print(value.item(), pid.item())
"""


def ask(*trainers, value=10):
    for trainer in trainers:
        print(value, file=trainer.stdin, flush=True)
    return [tuple(map(int, trainer.stdout.readline().split())) for trainer in trainers]


def test_scripts_that_race_share_one_process_and_different_models_do_not(bench):
    answers = ask(*(bench.script(TRAINER.format(factor=factor)) for factor in (2, 2, 2, 3)))
    assert [value for value, _ in answers] == [21, 21, 21, 31]
    assert len(set(answers[:3])) == 1 and answers[3][1] != answers[0][1]


def test_the_model_outlives_its_starter_and_exits_after_its_last_user(bench):
    starter, other = (bench.script(TRAINER.format(factor=2)) for _ in range(2))
    [(_, pid)] = ask(starter)
    ask(other)
    starter.kill()
    starter.wait()
    assert ask(other, value=1) == [(3, pid)]
    other.kill()
    wait_until(lambda: not is_running(pid))
    assert os.listdir(bench.folder / "run") == []


def test_ctrl_c_interrupts_a_call_and_a_stuck_model_still_exits(bench):
    model = bench.model()

    def interrupt():
        wait_until(bench.batches)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        bench.threads.submit(interrupt)
        model(rows(BLOCK))
    model.close()
    wait_until(lambda: not is_running(bench.loads()[0]))


def test_calls_in_flight_are_answered_after_a_kill(bench):
    model = bench.model()
    futures = [bench.occupy(model), *bench.enqueue(model, rows(1), rows(2))]
    futures.append(bench.threads.submit(asyncio.run, model.call_async(rows(3))))
    wait_until(lambda: model.stats()["queued_calls"] == 3)
    os.kill(bench.loads()[0], signal.SIGKILL)
    bench.release()
    assert [future.result().item() for future in futures] == [2 * BLOCK, 2, 4, 6]
    assert len(bench.loads()) == 2


def test_repeated_kills_under_load_lose_nothing(bench):
    model, done = bench.model(max_batch_size=4), threading.Event()

    def call_until_done(n):
        while not done.is_set():
            n += 100
            assert model(rows(*range(n, n + 5))).ravel().tolist() == list(
                range(2 * n, 2 * n + 10, 2)
            )

    futures = [bench.threads.submit(call_until_done, n) for n in range(6)]
    try:
        for count in range(1, 6):
            wait_until(lambda count=count: len(bench.loads()) == count)
            wait_until(lambda: model.stats()["calls"] > 50)
            os.kill(bench.loads()[-1], signal.SIGKILL)
    finally:
        done.set()
    assert [future.exception() for future in futures] == [None] * 6


def test_a_stopped_process_is_replaced_but_a_busy_one_is_not(bench, monkeypatch):
    patience = stretched(0.5)
    monkeypatch.setattr(_shared_model, "_PATIENCE_NS", int(patience * 1e9))
    model = bench.model()
    future = bench.occupy(model)
    assert not concurrent.futures.wait([future], timeout=4 * patience).done
    [first] = bench.loads()
    os.kill(first, signal.SIGSTOP)
    bench.release()
    assert future.result().item() == 2 * BLOCK
    assert not is_running(first)


def test_an_input_that_kills_the_process_fails_only_its_own_caller(bench):
    model = bench.model()
    bench.occupy(model)
    before, culprit, after = bench.enqueue(model, rows(1), rows(CRASH), rows(2))
    bench.release()
    with pytest.raises(Internal, match="died 3 times while it ran this input alone"):
        culprit.result()
    assert (before.result().item(), after.result().item(), model(rows(3)).item()) == (2, 4, 6)


def test_a_deadly_input_between_the_pieces_of_a_split_call_is_not_blamed_on_it(bench):
    model = bench.model(max_batch_size=2, max_enqueued_batches=50)
    bench.occupy(model)
    innocent, culprit = bench.enqueue(model, rows(*[SLOW] * 60), rows(CRASH, width=2))
    bench.release()
    with pytest.raises(Internal, match="died 3 times while it ran this input alone"):
        culprit.result()
    assert innocent.result().ravel().tolist() == [2 * SLOW] * 60


def test_a_broken_cuda_context_gets_a_new_process(bench):
    folder = str(bench.folder)

    def load():
        cuda = type("cuda", (), {"is_initialized": lambda: True, "synchronize": lambda: 1 / 0})
        stub = {"cuda": cuda, "set_grad_enabled": bool, "Tensor": type(None)}
        sys.modules["torch"] = type("torch", (), stub)
        return load_doubler(folder)

    model = bench.model(load, fingerprint="broken")
    with pytest.raises(KeyError):
        model(rows(RAISE))
    assert (model(rows(1)).item(), len(bench.loads())) == (2, 2)


@pytest.mark.parametrize(
    ("load", "kind", "message"),
    [
        (lambda: open("/no/weights"), FileNotFoundError, "/no/weights"),  # noqa: SIM115
        (lambda: 3, InvalidArgument, "returned a int"),
        (lambda: os._exit(1), Internal, "died 3 times while loading"),
    ],
)
def test_a_failed_load_reaches_every_call(bench, load, kind, message):
    model = bench.model(load)
    for _ in range(2):
        with pytest.raises(kind, match=message):
            model(rows(1))


def test_a_stopped_caller_or_a_babbling_one_harms_nobody(bench, monkeypatch):
    stopped, other = (bench.script(TRAINER.format(factor=2)) for _ in range(2))
    [(_, pid)] = ask(stopped)
    print(1, file=stopped.stdin, flush=True)
    stopped.send_signal(signal.SIGSTOP)
    monkeypatch.chdir(bench.folder / "run")
    with socket.socket(socket.AF_UNIX) as babbler:
        babbler.connect(os.listdir()[0])
        babbler.sendall(babbler.recv(16) + b"\x04\0\0\0" + b"\xff" * 4)
        assert babbler.recv(1) == b""
    assert ask(other) == [(21, pid)]


def test_the_models_output_goes_to_the_log(bench, monkeypatch):
    monkeypatch.setenv("POTLUCK_MODEL_LOG", str(bench.folder / "log"))
    bench.model(lambda: print("loading") or abs)(rows(1))
    assert (bench.folder / "log").read_text() == "loading\n"


def test_the_log_that_is_advised_shows_why_a_model_died(bench, monkeypatch):
    def load():
        os.write(2, b"no room for the weights\n")
        os._exit(1)

    with pytest.raises(Internal, match="set POTLUCK_MODEL_LOG to a file"):
        bench.model(load)(rows(1))
    monkeypatch.setenv("POTLUCK_MODEL_LOG", str(bench.folder / "log"))
    with pytest.raises(Internal):
        bench.model(load)(rows(1))
    assert "no room for the weights" in (bench.folder / "log").read_text()


class Doubled:
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.model(rows(index)).item()


@pytest.mark.parametrize(("start", "parent_calls"), [("fork", 0), ("fork", 1), ("spawn", 0)])
def test_torch_workers_call_one_model_across_epochs(bench, start, parent_calls):
    model = bench.model()
    for _ in range(parent_calls):
        model(rows(1))
    loader = torch.utils.data.DataLoader(
        Doubled(model), 4, num_workers=1 + (start == "fork"), multiprocessing_context=start
    )
    for _ in range(2):
        assert torch.cat(list(loader)).tolist() == list(range(0, 16, 2))
        time.sleep(1.5 * (start == "fork" and not parent_calls))  # Longer than the model lingers.
    assert (model(rows(1)).item(), len(bench.loads())) == (2, 1)


@pytest.fixture
def user_module(bench, monkeypatch):
    monkeypatch.syspath_prepend(bench.folder)
    names = []

    def write(name, text):
        (bench.folder / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


def test_load_sees_its_modules_globals_as_they_are_now(bench, user_module):
    module = user_module("scaler", "FACTOR = 1\ndef load(): return lambda batch: batch * FACTOR")
    module.FACTOR = 5
    assert bench.model(module.load)(rows(1)).item() == 5


def test_an_edited_module_does_not_answer_for_the_old_one(bench, user_module):
    layers = user_module("layers", "def forward(batch): return batch + 1")
    model = bench.model(lambda: layers.forward)
    assert model(rows(1)).item() == 2
    (bench.folder / "layers.py").write_text("def forward(batch): return batch + 100")
    os.kill(model.stats()["pid"], signal.SIGKILL)
    with pytest.raises(InvalidArgument, match="layers was edited"):
        model(rows(1))


def test_a_load_that_cannot_be_compared_is_private_unless_vouched_for(bench):
    load = functools.partial(lambda _: eval("abs"), None)
    with pytest.warns(UserWarning, match="not shared with other jobs.*eval"):
        private = [bench.model(load), bench.model(load)]
    vouched = [bench.model(load, fingerprint="v1"), bench.model(lambda: abs, fingerprint="v1")]
    for first, second in (private, vouched):
        first(rows(1))
        assert (second.stats() is not None) == (first is vouched[0])


def test_a_load_that_cannot_travel_is_refused(bench):
    lock = threading.Lock()
    with pytest.raises(InvalidArgument, match=r"cannot be sent.*lock"):
        bench.model(lambda: lock)


def test_one_model_may_call_another(bench):
    inner = bench.model()
    outer = bench.model(lambda: lambda batch: inner(batch) + 1, name="outer")
    assert outer(rows(3)).item() == 7

"""`potluck top`, `doctor`, `metrics` and the log, on real trainers."""

import contextlib
import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import time
import urllib.error
import urllib.request

import numpy as np
import pyte
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from harness import as_nobody, feeds, hubs, needs_root, potluck, wait_until
from potluck import DataLoader, cache
from potluck.batching import SharedModel

pytestmark = pytest.mark.lengthy

POTLUCK = [sys.executable, "-m", "potluck"]
TOKEN = "sixteen-characters"
HOSTILE = 'a "name"\\\n\x1b[2J{}'


class Top:
    """`potluck top` in an emulated terminal of 80 by 24."""

    def __init__(self):
        self._near, self._far = pty.openpty()
        fcntl.ioctl(self._far, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self._far)
        self.process = subprocess.Popen([*POTLUCK, "top"], start_new_session=True, **streams)
        self._screen = pyte.Screen(80, 24)
        self._stream = pyte.ByteStream(self._screen)

    def shows(self, pattern):
        while select.select([self._near], [], [], 0)[0]:
            self._stream.feed(os.read(self._near, 1 << 16))
        return re.search(pattern, "\n".join(self._screen.display))

    def press(self, keys):
        os.write(self._near, keys)

    def echoes(self):
        return termios.tcgetattr(self._far)[3] & termios.ECHO

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._near)
        os.close(self._far)


@pytest.fixture
def top():
    with contextlib.closing(Top()) as top:
        yield top


@pytest.fixture
def exporter():
    """Starts `potluck metrics`, and returns its address."""
    with contextlib.ExitStack() as stack:

        def exporter(**variables):
            command = [*POTLUCK, "metrics", "--listen", "127.0.0.1:0"]
            process = subprocess.Popen(command, env=os.environ | variables, stderr=-1, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return re.search(r"http://\S+", process.stderr.readline())[0]

        yield exporter


def scrape(url, **headers):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, headers=headers)) as response:
        families = text_string_to_metric_families(response.read().decode())
        return {sample.name: sample for family in families for sample in family.samples}


def reports(feed):
    return {trainer["pid"]: trainer["activity"]["samples"] for trainer in feed["trainers"]}


def training(trainer, pause=0.0):
    trainer.read()
    wait_until(lambda: any(reports(feed).get(trainer.pid) for feed in feeds()))
    return trainer.read_in_background(10**9, pause)


def doctor():
    return " ".join(potluck("doctor", "--seconds", "1").split())


def doctor_on_active_feeds():
    """A report for which the doctor saw work. A busy machine can hold up a job for a second."""
    saw_nothing = re.compile("Idle: |only just started|No sample was finished")
    return wait_until(lambda: not saw_nothing.search(report := doctor()) and report)


def load_negation():
    return np.negative


def test_top_shows_trainers_workers_the_window_and_models(start, top):
    wait_until(lambda: top.shows("No feeds are running"))
    trainers = [training(start({"delay": 0.002}, share=HOSTILE)) for _ in range(2)]
    with SharedModel("negation", load_negation) as model:
        model(np.ones((3, 1)))
        for trainer in trainers:
            row = rf"{trainer.pid} +1 +\d+  [█░]+ \d+/25 +[1-9]\d* +\d+% +\d+%"
            wait_until(lambda row=row: top.shows(row))
        wait_until(lambda: top.shows(r'"negation" +1 +0 +3\.0'))
    assert top.shows(re.escape(r'Feed "a \"name\"\\\n\u{1b}[2J{}"'))
    assert top.shows(r"trainers 2 .* CPU saved") and top.shows(r"window .* of 1.0 GiB")
    wait_until(lambda: top.shows(r"workers  2 "))


@pytest.mark.parametrize("key", [b"q", b"\x03"])
def test_top_scrolls_and_gives_the_terminal_back(start, top, key):
    for name in "abcd":
        start(share=name, num_workers=0).read()
    wait_until(lambda: top.shows('Feed "a"') and top.shows("0 lines above, 6 below"))
    top.press(b"\x1b[6~")
    wait_until(lambda: top.shows("6 lines above, 0 below") and not top.shows('Feed "a"'))
    assert not top.echoes()
    top.press(key)
    assert top.process.wait(30) == 0 and top.echoes()


def test_top_without_a_terminal():
    done = subprocess.run([*POTLUCK, "top"], capture_output=True, text=True)
    assert done.returncode == 1 and "needs a terminal" in done.stderr


def test_doctor_finds_a_starved_job_and_what_its_samples_cost(start):
    """Whether more workers would help depends on the machine's other work, and rightly so.

    The doctor's own tests give it figures and check its advice. This one checks the figures.
    """
    assert "No feeds are running" in doctor()
    began = time.monotonic()
    starved = training(start({"length": 10**5, "delay": 0.01}))
    report = doctor_on_active_feeds()
    assert f"Input-bound: 1 of 1 trainers. Pid {starved.pid}" in report
    assert "Each further job" in report
    assert "More workers would help" in report or "CPUs are full" in report
    costs = re.search(r"takes (\S+) ms of CPU and is blocked for (\S+) ms", report)
    cpu, blocked = map(float, costs.groups())
    assert cpu < 2 and blocked > 9

    [feed] = feeds()
    work = feed["work"]
    assert feed["useful_workers"] > 5 * feed["cpus"]
    assert work["blocked_seconds"] > 0.009 * feed["prepared"]
    working = work["cpu_seconds"] + work["blocked_seconds"]
    assert 0.9 * working < work["busy_seconds"] < time.monotonic() - began


def test_doctor_finds_a_job_that_never_waits(start):
    training(start({"length": 10**5}), pause=0.2)

    def waited():
        [feed] = feeds()
        return feed["trainers"][0]["activity"]["waited_seconds"]

    def report_if_fed():
        # A trainer that loses its CPU within `next()` does wait, and then the report may say so.
        before, report = waited(), doctor_on_active_feeds()
        return waited() - before < 0.02 and report

    assert "Not input-bound" in wait_until(report_if_fed, 120)


def test_doctor_says_what_sharing_saves_and_what_keeps_feeds_apart(start):
    for _ in range(2):
        training(start(), pause=0.01)
    for options in [{"dataset": {"width": 17}}, {"seed": 1}, {"share": HOSTILE}]:
        start(**options).read()
    # The doctor has nothing to say of sharing if a busy machine let no batch through meanwhile.
    report = wait_until(lambda: "Sharing saves" in (text := doctor()) and text)
    assert "Idle: no trainer asked" in report
    status = potluck("status")
    for text in (report, status):
        assert "dataset.width: 17 against" in text and 'order=: "fixed" against "any"' in text
    assert "only the name differs" in report and "\x1b" not in report


def test_metrics_count_what_happened(start, exporter):
    url = exporter()
    assert scrape(url) == {}
    first, second = start(share=HOSTILE, persistent_workers=True), start(share=HOSTILE)
    first.finish()
    os.kill(first.workers()[0], 9)
    wait_until(lambda: first.read() or feeds()[0]["worker_restarts"])
    second.finish()
    first.quit()
    wait_until(lambda: scrape(url)["potluck_trainer_samples_total"].value == 200)
    metrics, [feed] = scrape(url), feeds()
    for name in ["hits", "misses", "worker_restarts", "task_retries"]:
        assert metrics[f"potluck_feed_{name}_total"].value == feed[name]
    assert metrics["potluck_feed_hits_total"].value >= 200
    assert metrics["potluck_feed_window_bytes"].value == feed["window_bytes"] > 0
    saved = (feed["delivered_per_prepared"] - 1) * feed["work"]["cpu_seconds"]
    assert metrics["potluck_feed_cpu_seconds_saved"].value == pytest.approx(saved) != 0
    assert feed["cpu_seconds_saved"] == pytest.approx(saved)
    assert feed["useful_workers"] >= feed["cpus"]
    waited = metrics["potluck_trainer_waited_seconds_total"]
    assert waited.value > 0
    assert (waited.labels["feed"], waited.labels["pid"]) == (HOSTILE, str(second.pid))


@needs_root
def test_metrics_reach_another_user_only_with_the_token(exporter):
    open_to_nobody, guarded = exporter(), exporter(POTLUCK_TOKEN=TOKEN)
    assert scrape(guarded) == {}
    with as_nobody():
        assert scrape(guarded, Authorization=f"Bearer {TOKEN}") == {}
        for url, token in [(open_to_nobody, TOKEN), (guarded, ""), (guarded, TOKEN + "x")]:
            with pytest.raises(urllib.error.HTTPError, match="401"):
                scrape(url, Authorization=f"Bearer {token}")


@pytest.mark.parametrize(
    ("address", "message"), [("192.0.2.1", "a token is required"), ("localhost:x", "port")]
)
def test_metrics_refuse_an_address(address, message):
    command, variables = [*POTLUCK, "metrics", "--listen", address], {"POTLUCK_TOKEN": ""}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr


def test_the_log_tells_of_connections_kills_and_restarts(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = start(share=HOSTILE, variables={"POTLUCK_LOG": "log"})
    trainer.read()
    [hub], log = hubs(), tmp_path / "log"

    def read_until_logged(words):
        wait_until(lambda: trainer.read() or words in log.read_text())

    os.kill(trainer.workers()[0], signal.SIGKILL)
    read_until_logged("a worker was restarted")
    os.kill(hub, signal.SIGSTOP)
    read_until_logged("with a new hub")
    text = log.read_text()
    assert re.search(rf'{hub} DEBUG feed{{name="a .*"}}: connected', text)
    assert re.search(rf'{trainer.pid} +WARN .*killing .* subject="the hub"', text)
    assert all(re.match(r"\d{4}-\S+ \d+ +[A-Z]+ ", line) for line in text.splitlines())
    assert "\x1b" not in text


def test_a_model_logs_at_the_level_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("POTLUCK_LOG", str(log := tmp_path / "log"))
    monkeypatch.setenv("POTLUCK_LOG_LEVEL", " Info ")
    with SharedModel("negation", load_negation) as model:
        model(np.ones((3, 1)))
        assert f"{model.stats()['pid']}  INFO loaded the model" in log.read_text()
    assert "DEBUG" not in log.read_text()


@pytest.mark.parametrize(
    ("path", "level", "cause"), [("no/log", "", "No such file"), ("log", "loud", '"loud"')]
)
def test_a_log_that_cannot_be_had_is_reported_and_stops_nothing(tmp_path, path, level, cause):
    variables = os.environ | {"POTLUCK_LOG": str(tmp_path / path), "POTLUCK_LOG_LEVEL": level}
    done = subprocess.run([*POTLUCK, "status"], env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "POTLUCK_LOG" in done.stderr and cause in done.stderr


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_without_share_is_seen(start, top, workers):
    trainer = start({"length": 10**5, "delay": 0.005}, share=None, num_workers=workers)
    trainer.read_in_background(10**9)
    wait_until(lambda: top.shows(rf"(?s)Loader without share=.*{trainer.pid} +{workers} +0 "))
    wait_until(lambda: f"Input-bound: 1 of 1 trainers. Pid {trainer.pid}" in doctor())
    assert feeds() == []


def square(number):
    return number * number


def test_the_cache_is_shown(top, exporter):
    cached = cache(square, version="v1", limit="1 MiB")
    assert list(map(cached, [2, 2, 2, 3])) == [4, 4, 4, 9]
    wait_until(lambda: top.shows(r"Cache  .* of 1\.0 MiB, 2 hits, 2 misses, .* saved"))
    assert "2 hits, 2 misses" in doctor()
    metrics = scrape(exporter())
    assert metrics["potluck_cache_hits_total"].value == 2
    assert metrics["potluck_cache_size_bytes"].value == cached.stats().size_bytes > 0
    assert metrics["potluck_cache_saved_seconds_total"].value > 0


def test_doctor_suggests_the_cache_for_a_dataset_that_repeats(start):
    trainer = start({"length": 10**5})
    training(trainer, pause=0.01)
    assert "potluck.cache" not in doctor()
    with DataLoader(range(100), num_workers=1, share="plain") as loader:
        next(iter(loader))
        wait_until(lambda: "potluck.cache(dataset) would do it once" in doctor())

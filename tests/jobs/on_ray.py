"""Scenarios on a Ray cluster of two nodes. test_ray.py runs this, cut off from the network.

The classes are the script's own, as a user's would be, so they reach the actors as copies.
"""

import dataclasses
import itertools
import json
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

# Each of the many actors would take seconds to import it. Tune's trials and the example have it.
sys.modules["torch"] = None

import numpy as np  # noqa: E402
import psutil  # noqa: E402
import pytest  # noqa: E402
import ray  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402

from doctor import being_read, doctor_says, on_one_cpu  # noqa: E402
from harness import is_live, stretched, wait_until  # noqa: E402
from potluck import DataLoader, get_worker_info  # noqa: E402
from potluck.errors import Cancelled, Unavailable  # noqa: E402


class UnreadableError(OSError):
    pass


@dataclasses.dataclass
class Note:
    text: str


@dataclasses.dataclass
class Noise:
    length: int = 48
    pixels: int = 8
    broken: tuple = ()
    deadly: tuple = ()
    stuck: tuple = ()
    scale: int = 1

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.broken:
            raise UnreadableError("a bad sector")
        if index in self.deadly:
            os.kill(os.getpid(), signal.SIGKILL)
        if index in self.stuck:
            threading.Event().wait()
        image = np.full(self.pixels, index) + np.random.random(self.pixels) * self.scale
        return {"index": index, "image": image, "name": "x" * random.randrange(9)}


class Noted(Noise):
    def __getitem__(self, index):
        return {**super().__getitem__(index), "note": Note(str(index))}


def halve_the_noise(_):
    get_worker_info().dataset.scale = 0.5


def mix(samples):
    for sample in samples:
        sample["image"] *= random.random()
    return Note(repr([(sample["image"].tolist(), sample["note"]) for sample in samples]))


class Whereabouts:
    def __iter__(self):
        info, node = get_worker_info(), ray.get_runtime_context().get_node_id()
        for index in range(info.id, 10, info.num_workers):
            yield index, info.id, os.getpid(), node


class Endless:
    def __iter__(self):
        return (random.getrandbits(62) for _ in itertools.count())


class FromAFile:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Path("labels.txt").read_text()[index]


def on_ray(dataset, batch_size=4, num_workers=1, **options):
    return DataLoader(dataset, batch_size, num_workers=num_workers, executor="ray", **options)


def indices(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


def actors():
    """The live actors' processes, by the title that Ray gives them."""
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if "ray::PotluckWorker" in "".join(p.info["cmdline"] or ())]


def same_bytes_as_processes():
    options = {"shuffle": True, "seed": 7, "collate_fn": mix, "worker_init_fn": halve_the_noise}
    with DataLoader(Noted(), 4, num_workers=1, **options) as loader:
        expected = [list(loader), list(loader)]
    assert expected[0] != expected[1]
    for share in (None, "bytes"):
        with on_ray(Noted(), share=share, persistent_workers=True, **options) as loader:
            assert [list(loader), list(loader)] == expected


def streams_and_placement():
    with (
        on_ray(Whereabouts(), None, num_workers=2, share="finite") as loader,
        pytest.warns(UserWarning, match="Leave executor= out"),
    ):
        numbers, workers, pids, nodes = zip(*loader, strict=True)
    assert (numbers, workers) == (tuple(range(10)), (0, 1) * 5)
    assert (len(set(pids) - {os.getpid()}), len(set(nodes))) == (2, 2)
    with on_ray(Endless(), share="endless", order="latest") as loader:
        assert len(set(np.concatenate(list(itertools.islice(loader, 20))))) == 80


def errors_and_timeout():
    with on_ray(Noise(12, broken=(5,), stuck=(9,))) as loader:
        batches = iter(loader)
        assert indices([next(batches)]) == [0, 1, 2, 3]
        with pytest.raises(UnreadableError, match=r"(?s)dataset\[5\].*__getitem__.*bad sector"):
            next(batches)
        loader.timeout = stretched(0.5)
        with pytest.raises(Unavailable, match=r"dataset\[9\].* in a Ray actor"):
            next(batches)
    with pytest.raises(ZeroDivisionError, match="starting worker 0"):
        next(iter(on_ray(Noise(), worker_init_fn=lambda _: 1 / 0)))


def skipping_broken_and_deadly_samples():
    with on_ray(Noise(400, broken=(5,), deadly=(10,)), on_error="skip", seed=1) as loader:
        seen = indices(loader)
        assert [place for place, index in enumerate(seen) if index != place] == [5, 10]
        assert (len(seen), loader.stats().skipped) == (400, 2)


def other_files_on_a_node():
    """The actors keep the directory in which their node was started."""
    Path("labels.txt").write_text("abcd")
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    Path("labels.txt").write_text("abcx")
    with pytest.raises(ValueError, match=r"prepares other samples.*dataset\[3\]"):
        next(iter(on_ray(FromAFile(), share="files")))
    with on_ray(FromAFile(), share="files", fingerprint="harmless") as loader:
        assert list(loader) == [list("abcd")]
    Path("labels.txt").write_text("abcd")
    with on_ray(FromAFile(), share="same files") as loader:
        assert list(loader) == [list("abcd")]


class Spinning:
    """A sample names the parent of its worker. That of an actor is its node's raylet."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        began = time.thread_time()
        while time.thread_time() - began < 0.05:
            pass
        return os.getppid()


def the_doctors_advice_of_ray():
    local = DataLoader(Spinning(), None, num_workers=1, persistent_workers=True)
    with on_one_cpu(), local:
        assert set(local) == {os.getpid()}
        with being_read(local):
            doctor_says("other hosts' cores with potluck.DataLoader's executor=\"ray\"")
    with on_ray(Spinning(), None, num_workers=2) as loader:
        makers = list(loader)
    assert [makers.count(node) for node in set(makers) - {os.getpid()}] == [4, 4]


class Labels(FromAFile):
    def __init__(self, path, opens_early):
        self.path, self.file = path, path.open("rb") if opens_early else None

    def __getitem__(self, index):
        self.file = self.file or self.path.open("rb")
        return os.pread(self.file.fileno(), 1, index).decode()


def a_file_that_is_opened_on_first_use():
    (path := Path("opened.txt").absolute()).write_text("abcd")
    with pytest.raises(ValueError, match="Open files, locks and connections on first use"):
        list(on_ray(Labels(path, opens_early=True)))
    assert list(on_ray(Labels(path, opens_early=False))) == [list("abcd")]


def idle_and_dropped():
    loader = on_ray(Noise(), persistent_workers=True)
    assert indices(loader) == list(range(48))
    (thread,) = [thread for thread in threading.enumerate() if thread.name == "potluck-ray"]
    dispatcher = psutil.Process(thread.native_id)

    def sleeps_through():
        before = dispatcher.num_ctx_switches()
        time.sleep(1.2)
        return dispatcher.num_ctx_switches() == before

    wait_until(sleeps_through)
    (actor,) = actors()
    actor.kill()
    assert indices(loader) == list(range(48))
    del loader
    assert not thread.is_alive()


TRAINER = """
import sys
sys.modules["torch"] = None
from potluck import DataLoader
batches = iter(DataLoader(range(10**6), num_workers=1, executor="ray"))
print(next(batches), flush=True)
input()
"""


def killed_trainer():
    environment = {**os.environ, "RAY_ADDRESS": cluster.address}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TRAINER], env=environment, **pipes) as trainer:
        assert trainer.stdout.readline() == b"[0]\n"
        assert len(actors()) == 1
        trainer.kill()


@dataclasses.dataclass
class Counted:
    log: str

    def __len__(self):
        return 256

    def __getitem__(self, index):
        with open(self.log, "a") as log:
            print(index, file=log)
        return index


def trial(config):
    from ray import tune

    folder = Path(config["folder"])
    loader = on_ray(Counted(f"{folder}/calls"), config["batch"], shuffle=True, share="tune")
    batches = iter(loader)
    seen = next(batches).tolist()
    # Trials share only while they overlap.
    (folder / f"joined-{config['batch']}").touch()
    wait_until(lambda: len(list(folder.glob("joined-*"))) == 2, seconds=90)
    seen += [index for batch in batches for index in batch.tolist()]
    tune.report({"is_exact": sorted(seen) == list(range(256)), "hits": loader.stats().hits})


def tune_trials_share():
    """The two trials hold both CPUs of the cluster."""
    from ray import tune

    space = {"batch": tune.grid_search([8, 16]), "folder": os.getcwd()}
    results = tune.Tuner(trial, param_space=space, run_config=tune.RunConfig(verbose=0)).fit()
    assert [result.metrics["is_exact"] for result in results] == [True, True]
    # Each trial and each actor makes five calls for the probe, and the audit takes 64 rows, which
    # it may first have to make. Apart, the trials would make more than 512.
    calls = len(Path("calls").read_text().split())
    assert 256 < calls <= 256 + 20 + 32 + 2 * 64, calls


def lost_actor_and_node():
    # Large enough to travel through the nodes' object stores.
    dataset, losses = Noise(1200, pixels=8000), []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: losses.append(record.getMessage())
    logging.getLogger("potluck").addHandler(handler)

    def digest(batch):
        assert (batch["index"] == batch["image"].astype(int).T).all()
        return batch["index"].tolist(), hash(batch["image"].tobytes())

    with DataLoader(dataset, 4, shuffle=True, seed=3, num_workers=1) as loader:
        expected = list(map(digest, loader))
    options = {"num_workers": 2, "shuffle": True, "persistent_workers": True}
    shared = on_ray(dataset, share="faults", window="4MiB", **options)
    seeded = on_ray(dataset, seed=3, **options)
    with shared, seeded:
        passes = []
        for step, pair in enumerate(zip(shared, seeded, strict=True)):
            passes.append(list(map(digest, pair)))
            if step in (10, 150):
                wait_until(lambda: len(actors()) == 4)
            if step == 10:
                actors()[0].kill()
            if step == 150:
                cluster.remove_node(second_node, allow_graceful=False)
        of_shared, of_seeded = map(list, zip(*passes, strict=True))
        assert sorted(i for batch, _ in of_shared for i in batch) == list(range(1200))
        assert of_seeded == expected

        def is_back_to_strength():
            assert sorted(indices(shared)) == sorted(indices(seeded)) == list(range(1200))
            return len(losses) >= 3 and len(actors()) == 4

        wait_until(is_back_to_strength)
    assert all("a Ray actor" in loss and "starting another" in loss for loss in losses), losses


def shutdown_under_a_loader():
    batches = iter(on_ray(Noise(stuck=(4,))))
    next(batches)
    ray.shutdown()
    with pytest.raises(Cancelled, match=r"Ray was shut down.*close the loader first"):
        next(batches)
    assert not ray.is_initialized()


def a_loader_that_is_closed_before_the_shutdown():
    """It then reads again in a later connection to Ray."""
    loader = on_ray(Noise(), persistent_workers=True)
    for _ in range(2):
        ray.init(address=cluster.address, ignore_reinit_error=True)
        assert indices(loader) == list(range(48))
        loader.close()
        ray.shutdown()


if __name__ == "__main__":
    folder, report = Path(sys.argv[1]), {}
    # Ray takes some twenty seconds to give a node up, unless it is told to hurry.
    hurry = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False}
    os.chdir(folder)
    cluster = Cluster(initialize_head=True, head_node_args={**node, "_system_config": hurry})
    second_node = cluster.add_node(**node)
    ray.init(address=cluster.address)
    for name in sys.argv[2:]:
        os.chdir(folder)
        began = time.monotonic()
        try:
            globals()[name]()
            wait_until(lambda: not any(map(is_live, actors())))
            report[name] = None
        except BaseException:
            report[name] = traceback.format_exc()
        print(f"{name}: {time.monotonic() - began:.1f} s\n{report[name] or ''}", flush=True)
    (folder / "report.json").write_text(json.dumps(report))
    ray.shutdown()  # Before its cluster, or the driver fails as it exits.

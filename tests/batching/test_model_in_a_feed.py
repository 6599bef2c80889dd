import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from model_bench import rows

import potluck
from forked import in_step, noted, together
from potluck._fingerprint import fingerprint

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "linear_probes.py"


class Encoded:
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 256

    def __getitem__(self, index):
        return self.model(np.array([float(index)]))[0]


def test_a_dataset_is_fingerprinted_by_its_model_and_not_by_its_use(bench):
    used, fresh, other = bench.model(), bench.model(max_batch_size=3), bench.model(lambda: abs)
    used(rows(1))
    used, fresh, other = (fingerprint(Encoded(model)) for model in (used, fresh, other))
    assert used.opaque is None and used == fresh != other


def test_a_shared_feed_computes_each_output_once(bench):
    # Like a real network, this one rounds differently at each batch size.
    def load():
        return lambda batch: batch * 2 + 1e-9 * len(batch)

    def job(number, meet):
        arguments = {"batch_size": 8, "shuffle": True, "num_workers": 2, "share": "encoded"}
        with noted() as warnings, potluck.DataLoader(Encoded(model), **arguments) as loader:
            for _ in range(2):
                outputs = torch.cat(in_step(loader, meet))
                assert outputs.round().sort().values.tolist() == list(range(0, 512, 2))
        return warnings

    model = bench.model(load, batch_timeout=0.002)
    assert together(job, 3) == [[]] * 3
    # The audit and late joiners add some; without sharing it is 6 * 256.
    assert model.stats()["rows"] < 4 * 256


def test_status_shows_the_model(bench):
    model = bench.model(max_batch_size=4, allowed_batch_sizes=[4])
    bench.occupy(model)
    [call] = bench.enqueue(model, rows(1, 2))
    command = [sys.executable, "-m", "potluck", "status"]
    [shown] = json.loads(subprocess.check_output([*command, "--json"]))["models"]
    assert (shown["name"], shown["queued_calls"], shown["queued_rows"]) == ("model", 1, 2)
    bench.release()
    call.result()
    text = subprocess.check_output(command, text=True)
    for part in ['Model "model"', "0 calls, 0 rows", "0 retries", "1.5 rows", "5 rows", "p99"]:
        assert part in text


def test_the_examples_encoder_matches_a_direct_call(bench):
    spec = importlib.util.spec_from_file_location("linear_probes", EXAMPLE)
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    images = torch.stack([example.stripes(index, 64) for index in range(24)])
    expected = example.load_encoder()(images)
    shared = bench.model(example.load_encoder, max_batch_size=5, batch_timeout=0.002)
    features = torch.cat(list(bench.threads.map(shared, images.split([1, 2, 3, 7, 11]))))
    torch.testing.assert_close(features, expected, rtol=1e-3, atol=1e-4)


def test_the_example_trains_four_probes(bench):
    command = [sys.executable, EXAMPLE, "--images=384", "--size=64"]
    said = subprocess.run(command, text=True, capture_output=True)
    assert said.returncode == 0 and "not shared" not in said.stderr, said.stderr
    accuracies = [float(number) for number in re.findall(r"accuracy (\S+)", said.stdout)]
    assert len(accuracies) == 4 and max(accuracies) > 0.8

"""Real Ultralytics trainings. Its licence is AGPL, so only `make test-ultralytics` runs these."""

import contextlib
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from jobs.launch import TESTS

pytestmark = pytest.mark.timeout(600)

RUN = "-m", "potluck", "run"
IMAGES = {"train": 64, "val": 24}
OFFLINE = "unshare", "--map-current-user", "--net"


@pytest.fixture
def folder(tmp_path):
    draws, data = random.Random(0), tmp_path / "data"
    for split, count in IMAGES.items():
        for kind in "images", "labels":
            (data / kind / split).mkdir(parents=True)
        for number in range(count):
            image = Image.frombytes("RGB", (80, 80), draws.randbytes(3 * 80 * 80))
            x, y = draws.randint(20, 60), draws.randint(20, 60)
            box = x - 16, y - 16, x + 16, y + 16
            ImageDraw.Draw(image).rectangle(box, ("red", "blue")[number % 2])
            image.save(data / f"images/{split}/{number}.jpg")
            label = f"{number % 2} {x / 80} {y / 80} 0.4 0.4\n"
            (data / f"labels/{split}/{number}.txt").write_text(label)
    splits = {split: f"images/{split}" for split in IMAGES}
    described = {"path": str(data), **splits, "names": ["red", "blue"]}
    (data / "data.yaml").write_text(json.dumps(described))
    # Ultralytics downloads this font unless it is there. Without plots it is never read.
    (tmp_path / "config/Ultralytics").mkdir(parents=True)
    (tmp_path / "config/Ultralytics/Arial.ttf").touch()
    return tmp_path


@contextlib.contextmanager
def training(folder, name, launcher=(), workers=2, mosaic=1):
    """Starts one. The result is a function that waits for it, and gives its report and its log."""
    can_isolate = not subprocess.run([*OFFLINE, "true"], capture_output=True).returncode
    script, log = Path(__file__).with_name("train.py"), folder / f"{name}.log"
    command = [*(OFFLINE * can_isolate), sys.executable, *launcher, script, folder, name]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")])),
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "0",
        "ULTRALYTICS_SKIP_REQUIREMENTS_CHECKS": "1",
        "YOLO_CONFIG_DIR": str(folder / "config"),
    }
    with log.open("w") as file:
        process = subprocess.Popen(
            [*command, str(workers), str(mosaic)],
            cwd=folder,
            env=os.environ | variables,
            stdout=file,
            stderr=file,
        )

    def result():
        assert process.wait() == 0, log.read_text()
        return json.loads((folder / f"{name}.json").read_text()), log.read_text()

    try:
        yield result
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_losses_are_those_of_plain_python(folder, workers):
    with training(folder, "plain", (), workers) as result:
        expected, _ = result()
    with training(folder, "ours", RUN, workers) as result:
        seen, log = result()
    assert expected.pop("iterator").startswith("torch.")
    assert seen.pop("iterator").startswith("potluck.")
    assert seen == expected and len(set(seen["losses"])) == 3 * IMAGES["train"] // 8
    assert "runs on torch's class" not in log


@pytest.mark.parametrize("mosaic", [0, 1])
def test_two_jobs_share_unless_a_mosaic_mixes_in_earlier_samples(folder, mosaic):
    launcher = *RUN, "--share", "yolo"
    with (
        training(folder, "sweep1", launcher, mosaic=mosaic) as first,
        training(folder, "sweep2", launcher, mosaic=mosaic) as second,
    ):
        logs = first()[1] + second()[1]
    assert ("depends on the samples that its worker has read before" in logs) == bool(mosaic)
    # The last epoch has no mosaics in either case.
    shared_epochs = {"train": 1 if mosaic else 3, "val": 3}
    for split, count in IMAGES.items():
        hits = re.findall(rf"YOLODataset of {count}: delivered .*?(\d+) from other jobs", logs)
        assert len(hits) == 2 and sum(map(int, hits)) >= 0.6 * shared_epochs[split] * count, logs

"""An Ultralytics training that knows nothing of Potluck: train.py FOLDER NAME WORKERS MOSAIC.

If the name begins with "sweep", it keeps pace with one other such job.
"""

import json
import sys
from pathlib import Path

from ultralytics import YOLO, settings

from jobs.sweep import meet


def set_workers(trainer):
    # Ultralytics sets them to 0 on the CPU, whatever it is told.
    trainer.args.workers = int(workers)


def note_loss(trainer):
    report["losses"].append(trainer.loss.item().hex())
    report["iterator"] = type(trainer.train_loader.iterator).__module__
    if name.startswith("sweep"):
        meet(Path(folder), f"epoch{trainer.epoch}")


if __name__ == "__main__":
    folder, name, workers, mosaic = sys.argv[1:]
    settings.update({key: False for key, value in settings.items() if value is True})
    model, report = YOLO("yolo11n.yaml"), {"losses": []}
    model.add_callback("on_pretrain_routine_start", set_workers)
    model.add_callback("on_train_batch_end", note_loss)
    model.train(
        data=f"{folder}/data/data.yaml",
        project=folder,
        name=name,
        epochs=3,
        mosaic=float(mosaic),
        close_mosaic=1,
        imgsz=64,
        batch=8,
        device="cpu",
        pretrained=False,
        amp=False,
        plots=False,
    )
    report["validation"] = [
        line.split(",")[2:] for line in model.trainer.csv.read_text().splitlines()
    ]
    Path(folder, f"{name}.json").write_text(json.dumps(report))

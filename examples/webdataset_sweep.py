"""A plain torch script over WebDataset shards, whose trials share one stream under `potluck run`.

    for lr in 0.001 0.003 0.01; do
        potluck run --share stripes examples/webdataset_sweep.py shards --lr $lr &
    done; wait

The first trial writes the folder `shards`. Each prints the losses that it would print under plain
`python`, and `potluck run` then says how many of its samples came from the others. Trials share
only while they run at the same time, and only if all three seeds below are the same.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np
import torch
import webdataset as wds
from PIL import Image
from stripes import CLASSES, SIDE, Stripes

SHARDS, SHARD_ROWS, EPOCHS = 4, 512, 2


def write_shards(folder):
    """The folder appears whole or not at all, since several trials may start together."""
    stripes = Stripes(SHARDS * SHARD_ROWS, augment=False)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch, "shards")).mkdir()
        for shard in range(SHARDS):
            with wds.TarWriter(str(draft / f"{shard}.tar")) as writer:
                for index in range(shard * SHARD_ROWS, (shard + 1) * SHARD_ROWS):
                    values, label = stripes[index]
                    pixels = np.clip(128 + 16 * values, 0, 255).astype(np.uint8)
                    image = Image.fromarray(pixels.reshape(SIDE, SIDE))
                    writer.write({"__key__": str(index), "png": image, "cls": label})
        # This fails if another trial was quicker.
        with contextlib.suppress(OSError):
            draft.rename(folder)


def augment(pixels):
    values = (torch.from_numpy(pixels).flatten() - 0.5) * 4
    return values + 0.1 * torch.randn_like(values)


def train(folder, lr):
    torch.manual_seed(0)
    urls = [str(folder / f"{shard}.tar") for shard in range(SHARDS)]
    # Without its seeds WebDataset shuffles by the clock, and no two trials have the same stream.
    dataset = (
        wds.WebDataset(urls, shardshuffle=SHARDS, seed=0)
        .shuffle(200, seed=0)
        .decode("l")
        .to_tuple("png", "cls")
        .map_tuple(augment, int)
    )
    loader = wds.WebLoader(dataset, batch_size=32, num_workers=2)
    model = torch.nn.Linear(SIDE * SIDE, CLASSES)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for epoch in range(EPOCHS):
        losses = []
        for inputs, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"lr {lr}, epoch {epoch}: loss {sum(losses) / len(losses)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lr", type=float, default=0.003)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if not (arguments.folder / "0.tar").exists():
        write_shards(arguments.folder)
    train(arguments.folder, arguments.lr)

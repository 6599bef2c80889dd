"""Four linear-probe trials on one pretrained ResNet-18, which is loaded and run once for all.

    python examples/linear_probes.py            # the trials share the encoder and the samples
    python examples/linear_probes.py --alone    # for comparison: each trial has its own encoder

The task is to tell the direction of noisy stripes, so there is no data to download.
"""

import argparse
import functools
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import potluck
from potluck.batching import SharedModel

LEARNING_RATES = (0.003, 0.01, 0.03, 0.1)
CLASSES = 4


def load_encoder():
    import timm

    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0)
    network.eval().to(device, memory_format=torch.channels_last)

    @torch.no_grad()
    def encode(images):
        pixels = images.to(device)[:, None].expand(-1, 3, -1, -1) / 64 - 2
        return network(pixels.contiguous(memory_format=torch.channels_last)).cpu()

    return encode


def stripes(index, size):
    random = np.random.default_rng(index)
    angle = np.pi * (index % CLASSES + random.uniform(-0.3, 0.3)) / CLASSES
    y, x = np.ogrid[:size, :size]
    phase = (x * np.cos(angle) + y * np.sin(angle)) / random.uniform(2, 6)
    wave = 96 + 64 * np.sin(phase, dtype=np.float32)
    return torch.from_numpy(wave.astype(np.uint8) + random.integers(0, 64, wave.shape, np.uint8))


class Features:
    def __init__(self, encoder, count, size):
        self.encoder, self.count, self.size = encoder, count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        features = self.encoder(torch.stack([stripes(index, self.size) for index in indices]))
        return [(row, index % CLASSES) for row, index in zip(features, indices, strict=True)]


def trial(learning_rate, options, everyone_ready):
    """Trains a probe for one pass. Returns its accuracy on unseen batches, and the seconds."""
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(max(1, cores // len(LEARNING_RATES)))
    if options.alone:
        encoder, arguments = load_encoder(), {}
        make_loader = torch.utils.data.DataLoader
    else:
        encoder = SharedModel("resnet18", load_encoder, max_batch_size=32, batch_timeout=0.002)
        make_loader, arguments = potluck.DataLoader, {"num_workers": 1, "share": "stripes"}
    dataset = Features(encoder, options.images, options.size)
    loader = make_loader(dataset, batch_size=16, shuffle=True, **arguments)
    probe = torch.nn.Linear(len(dataset[0][0]), CLASSES)
    optimizer = torch.optim.Adam(probe.parameters(), learning_rate)

    everyone_ready.wait(600)
    began, correct = time.monotonic(), []
    for features, labels in loader:
        logits = probe(features)
        correct += (logits.argmax(1) == labels).tolist()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
    return np.mean(correct[len(correct) // 2 :]), time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--images", type=int, default=768)
    parser.add_argument("--size", type=int, default=224, help="the side of an image in pixels")
    parser.add_argument("--alone", action="store_true", help="share nothing")
    options = parser.parse_args()

    fork = multiprocessing.get_context("fork")
    with fork.Manager() as manager, ProcessPoolExecutor(len(LEARNING_RATES), fork) as trials:
        ready = manager.Barrier(len(LEARNING_RATES))
        run = functools.partial(trial, options=options, everyone_ready=ready)
        results = list(trials.map(run, LEARNING_RATES))
    for learning_rate, (accuracy, _) in zip(LEARNING_RATES, results, strict=True):
        print(f"learning rate {learning_rate}: accuracy {accuracy:.2f}")
    print(f"training took {max(seconds for _, seconds in results):.2f} s")


if __name__ == "__main__":
    main()

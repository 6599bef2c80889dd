"""ImageNet's training recipe, written anew for each loader that needs a pipeline of its own.

Each function prepares the files that its loader needs, and returns what makes the loader.
"""

import ctypes.util
import importlib.util
import itertools
import random
import tarfile

import numpy as np
import torch
from torchvision import datasets, transforms

from potluck import _native

BATCH, SIDE, CORES = 64, 224, _native.cpus()
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def for_ever(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def dali(folder):
    def make():
        from nvidia.dali import fn, pipeline_def, types

        @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None)
        def recipe():
            files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True)
            images = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1])
            images = fn.resize(images, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR)
            options = {"mean": list(255 * MEAN), "std": list(255 * STD), "dtype": types.FLOAT}
            return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **options), labels

        pipeline = recipe()
        pipeline.build()
        return (pipeline.run() for _ in itertools.count())

    return make


def turboloader(folder):
    def make():
        import turboloader

        options = {"batch_size": BATCH, "num_workers": CORES, "image_size": SIDE, "shuffle": True}
        options |= {"transform": turboloader.ImageNetNormalize(), "train_aug": True}
        return for_ever(turboloader.DataLoader(str(file), output_format="pytorch", **options))

    file = folder.with_suffix(".tar")
    with tarfile.open(file, "w", format=tarfile.USTAR_FORMAT) as tar:
        for path in sorted(folder.glob("*/*")):
            tar.add(path, path.name)
    return make


def spdl(folder):
    """FFmpeg decodes, crops, resizes and flips. SPDL leaves normalising to torch."""

    def make():
        import spdl.io
        from spdl.pipeline import PipelineBuilder

        def decode(path):
            packets = spdl.io.demux_image(path)
            shape = torch.empty(0, packets.height, packets.width)
            box = transforms.RandomResizedCrop.get_params(shape, [0.08, 1], [3 / 4, 4 / 3])
            steps = ["crop=y={}:x={}:h={}:w={}".format(*box), f"scale={SIDE}:{SIDE}:flags=bilinear"]
            steps += ["hflip"] * random.getrandbits(1) + ["format=pix_fmts=rgb24"]
            return spdl.io.decode_packets(packets, filter_desc=",".join(steps))

        def collate(frames):
            images = spdl.io.to_torch(spdl.io.convert_frames(frames))
            return images.float().sub_(mean).div_(std).permute(0, 3, 1, 2)

        mean, std = (torch.tensor(255 * each, dtype=torch.float32) for each in (MEAN, STD))
        paths = list(map(str, folder.glob("*/*")))
        builder = PipelineBuilder().add_source(for_ever(random.sample(paths, len(paths))))
        builder = builder.pipe(decode, concurrency=CORES).aggregate(BATCH).pipe(collate)
        pipeline = builder.add_sink(2).build(num_threads=CORES + 1)
        with pipeline.auto_stop():
            yield from pipeline

    return make


def ffcv(folder):
    from ffcv import fields, loader, writer
    from ffcv import transforms as steps
    from ffcv.fields import decoders

    def make():
        image = [decoders.RandomResizedCropRGBImageDecoder((SIDE, SIDE))]
        image += [
            steps.RandomHorizontalFlip(),
            steps.NormalizeImage(255 * MEAN, 255 * STD, np.float32),
        ]
        image += [steps.ToTensor(), steps.ToTorchImage()]
        pipelines = {"image": image, "label": [decoders.IntDecoder()]}
        options = {"order": loader.OrderOption.RANDOM, "pipelines": pipelines}
        return for_ever(loader.Loader(file, BATCH, CORES, **options))

    file = str(folder.with_name("raw.beton"))
    columns = {"image": fields.RGBImageField(write_mode="raw"), "label": fields.IntField()}
    packer = writer.DatasetWriter(file, columns, num_workers=CORES)
    packer.from_indexed_dataset(datasets.ImageFolder(folder))
    return make


def available(folder):
    peers = {"DALI": dali(folder), "TurboLoader": turboloader(folder)}
    if ctypes.util.find_library("avcodec"):
        peers["SPDL"] = spdl(folder)
    else:
        print("SPDL is left out, because it needs FFmpeg's libraries.")
    if importlib.util.find_spec("ffcv"):
        peers["FFCV, packed raw"] = ffcv(folder)
    return peers

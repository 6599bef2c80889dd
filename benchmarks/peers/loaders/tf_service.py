"""tf.data service: no compression, and the cross-trainer cache when there are several trainers."""

import tensorflow as tf

from .. import datasets
from ..job import BATCH, PEER_CACHE, READY_SHAPES, SIDE

TRAINERS_HOLD_DATA = False
_PORT = 5050
_TARGET = f"grpc://localhost:{_PORT}"
_DATASET_ID = "bench"

service = tf.data.experimental.service


def _augment(path, label):
    """The crop of `datasets.Jpegs`. tf.data decodes only that part, which OpenCV cannot."""
    contents = tf.io.read_file(path)
    size = tf.cast(tf.io.extract_jpeg_shape(contents)[:2], tf.float32)
    area = size[0] * size[1] * tf.random.uniform([], 0.08, 1)
    aspect = (4 / 3) ** tf.random.uniform([], -1, 1)
    crop = tf.minimum(size, tf.round(tf.sqrt([area / aspect, area * aspect])))
    corner = tf.random.uniform([2]) * (size - crop)
    box = tf.cast(tf.concat([corner, crop], 0), tf.int32)
    image = tf.io.decode_and_crop_jpeg(contents, box, channels=3)
    image = tf.cast(tf.image.resize(image, (SIDE, SIDE)), tf.uint8)
    return tf.image.random_flip_left_right(image), label


def _pipeline(job):
    if job.is_ready_made:
        batch = datasets.ready_batch(READY_SHAPES[job.data])
        return tf.data.Dataset.from_tensors((batch,)).repeat()
    paths = datasets.jpeg_paths(job)
    files = tf.data.Dataset.from_tensor_slices((paths, tf.range(len(paths), dtype=tf.int64)))
    images = files.shuffle(len(paths)).repeat().map(_augment, tf.data.AUTOTUNE, deterministic=False)
    return images.batch(BATCH, drop_remainder=True).prefetch(2)


def _element_spec(job):
    if job.is_ready_made:
        return (tf.TensorSpec(READY_SHAPES[job.data], tf.uint8),)
    return tf.TensorSpec((BATCH, SIDE, SIDE, 3), tf.uint8), tf.TensorSpec([BATCH], tf.int64)


def serve(job, announce):
    from tensorflow.core.protobuf import service_config_pb2

    dispatcher = service.DispatchServer(service.DispatcherConfig(port=_PORT))
    # Only the protocol buffer has a field for the cache's size, which is 10 GiB by default.
    config = service_config_pb2.WorkerConfig(
        dispatcher_address=f"localhost:{_PORT}",
        worker_address="localhost:%port%",
        protocol="grpc",
        cross_trainer_cache_size_bytes=PEER_CACHE // job.setting,
    )
    workers = [service.WorkerServer(config) for _ in range(job.setting)]
    service.register_dataset(_TARGET, _pipeline(job), compression=None, dataset_id=_DATASET_ID)
    announce()
    return dispatcher, workers


def open_loader(job, _dataset, number):
    cache = service.CrossTrainerCache(f"trainer {number}") if job.trainers > 1 else None
    batches = service.from_dataset_id(
        service.ShardingPolicy.OFF,
        _TARGET,
        _DATASET_ID,
        _element_spec(job),
        job_name="bench",
        cross_trainer_cache=cache,
    )
    return batches.as_numpy_iterator()

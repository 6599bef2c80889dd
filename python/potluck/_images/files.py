"""Loads an opened file without decoding it, or takes its pixels from the cache.

`Image.open` has read the header as always, so `info` and the limit on pixels are Pillow's. A file
that is damaged or unusual goes on to Pillow's `load`, which raises where it always did.
"""

import contextlib
import functools
import inspect
import io
from typing import Any

import numpy as np
from PIL import Image, ImageFile, _imaging

from potluck._images import checks, deferred, stored
from potluck._images.scope import Function, thread
from potluck._native import JpegDecoder, Pixels

# A file may carry more than its pixels, such as a video. That is not worth reading.
_MAX_BYTES_PER_PIXEL, _MAX_OTHER_BYTES = 8, 1 << 20
_CACHED_CLASSES = ("JpegImageFile", "PngImageFile", "WebPImageFile")


@functools.cache
def decoder() -> JpegDecoder:
    return JpegDecoder(inspect.getfile(_imaging))


def load(original: Function) -> Function:
    load_unless_deferred = deferred.load(original)

    def load(image: ImageFile.ImageFile) -> Any:
        is_unloaded = vars(image).get(deferred.COMPILED, ...) is None
        if is_unloaded and thread.is_native and deferred.has_pillows_class(image):
            # Whatever goes wrong here, Pillow meets it again and reports it in its own way.
            with contextlib.suppress(Exception):
                (_load_from_cache if thread.cache else _load_undecoded)(image)
        return load_unless_deferred(image)

    return load


def _load_undecoded(image: ImageFile.ImageFile) -> None:
    # Since Pillow 13.1, the tile of a whole image has no edges.
    wholes = [[("jpeg", edges, 0, (image.mode, ""))] for edges in (None, (0, 0, *image.size))]
    # `draft` asks the decoder for another size or mode.
    is_as_opened = image.tile in wholes and not image.decoderconfig
    if type(image).__name__ == "JpegImageFile" and is_as_opened and checks.is_native("decode"):
        pixels = decoder().open(_read(image))
        if pixels.size == image.size and image.mode == ("L" if pixels.bands == 1 else "RGB"):
            _finish(image)
            deferred.defer(image, pixels)


def _load_from_cache(image: ImageFile.ImageFile) -> None:
    if type(image).__name__ not in _CACHED_CLASSES or image.decoderconfig:
        return
    if getattr(image, "is_animated", False):
        return
    entry = stored.decoded(thread.cache, _read(image))
    if entry.header != stored.header_of(image):
        return
    _finish(image)
    image.info.update(entry.info)
    vars(image).update(entry.state)
    if image.mode in deferred.MODES and checks.is_native("crop"):
        deferred.defer(image, Pixels.over(entry.pixels, image.size))
    else:
        image.im = Image.frombytes(image.mode, image.size, np.asarray(entry.pixels).data).im


def _read(image: ImageFile.ImageFile) -> bytes:
    assert image.fp
    image.fp.seek(0, io.SEEK_END)
    length = image.fp.tell()
    if length > _MAX_BYTES_PER_PIXEL * image.width * image.height + _MAX_OTHER_BYTES:
        raise ValueError("the file is mostly something else")
    image.fp.seek(0)
    return image.fp.read(length)


def _finish(image: ImageFile.ImageFile) -> None:
    """Lets go of the file, as loading does."""
    if image._exclusive_fp and image.fp:
        image.fp.close()
    image.fp, image.tile, image.readonly = None, [], 0

"""The record file. Every later release must open what this one writes: see docs/repeat.md.

A header line is followed by frames, which are only ever appended. Each frame ends with 16 bits of
a CRC over the whole file so far, so a reader finds where a killed writer stopped.
"""

import array
import contextlib
import json
import mmap
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from potluck._support.messages import Origin
from potluck._workers.failure import Failure
from potluck.errors import Internal, InvalidArgument

FORMAT = 1
_MAGIC = b"potluck record\n"
_MAX_HEADER_BYTES = 16 << 20

# A frame begins with the varint `count << 4 | ends_batch << 3 | kind`.
_NOTE, _ROWS, _WIDE_ROWS, _BLOCK, _PICK, _NUMBER = range(6)
_ENDS_BATCH = 8
_ROW = np.dtype([("key", "<i4"), ("seed", "<u8")])
_WIDE_ROW = np.dtype([("key", "<i8"), ("seed", "<u8")])
_ITEM_BYTES = (1, _ROW.itemsize, _WIDE_ROW.itemsize, 8, 4, 0)

Note = dict[str, Any]


class Writer:
    def __init__(self, path: Path, header: Note) -> None:
        self._path = path
        start = _MAGIC + json.dumps({"format": FORMAT, **header}).encode() + b"\n"
        self._crc, self._pending = zlib.crc32(start), bytearray(start)
        self._block: Origin | None = None
        self._pass: int | None = None
        self._next_number: int | None = None
        self._write("xb")

    def note(self, ordinal: int, note: Note) -> None:
        """Add a note to a pass. The frames that follow belong to that pass too."""
        if ordinal != self._pass:
            self._pass, self._block, self._next_number = ordinal, None, None
        data = json.dumps({"pass": ordinal, **note}).encode()
        self._frame(_NOTE, len(data), data)
        self._write("ab")

    def batch(self, ordinal: int, number: int, origins: list[Origin]) -> None:
        if ordinal != self._pass:
            self.note(ordinal, {})
        if number != self._next_number:
            self._frame(_NUMBER, number, b"")
        self._next_number = number + 1
        origins = _merged(origins)
        for origin in origins:
            ending = _ENDS_BATCH if origin is origins[-1] else 0
            keys = np.array(origin.keys, "<i8")
            if origin.rows is None:
                is_wide = (keys != keys.astype("<i4")).any()
                rows = np.empty(len(keys), _WIDE_ROW if is_wide else _ROW)
                rows["key"], rows["seed"] = keys, origin.seeds
                self._frame((_WIDE_ROWS if is_wide else _ROWS) | ending, len(rows), rows.tobytes())
                continue
            if (block := Origin(origin.keys, origin.seeds)) != self._block:
                self._block, seed = block, origin.seeds[0].to_bytes(8, "little")
                self._frame(_BLOCK, 1 + len(keys), seed + keys.tobytes())
            self._frame(_PICK | ending, len(origin.rows), np.array(origin.rows, "<u4").tobytes())
        self._write("ab")

    def _frame(self, kind: int, count: int, payload: bytes) -> None:
        head, frame = count << 4 | kind, bytearray()
        while head >= 0x80:
            frame.append(head & 0x7F | 0x80)
            head >>= 7
        frame += bytes([head]) + payload
        self._crc = zlib.crc32(frame, self._crc)
        self._pending += frame + (self._crc & 0xFFFF).to_bytes(2, "little")

    def _write(self, mode: str) -> None:
        """The batch is in the file before the training loop sees it, so a kill loses none."""
        try:
            with open(self._path, mode) as file:
                file.write(self._pending)
        except FileExistsError:
            raise already_exists(self._path) from None
        except OSError as error:
            raise Internal(f"record={str(self._path)!r} cannot be written: {error}") from error
        self._pending.clear()


def already_exists(path: Path) -> InvalidArgument:
    return InvalidArgument(
        f"record={str(path)!r} exists already, and is not overwritten. Give each run, loader and "
        "rank a path of its own"
    )


def _merged(origins: list[Origin]) -> list[Origin]:
    """Join neighbours whose rows were seeded one by one, which saves a frame for each."""
    merged = [Origin([], [])]
    for origin in origins:
        if origin.rows is None and merged[-1].rows is None:
            merged[-1].keys.extend(origin.keys)
            merged[-1].seeds.extend(origin.seeds)
        else:
            merged.append(Origin(list(origin.keys), list(origin.seeds), origin.rows))
    return [origin for origin in merged if origin.keys] or merged


class RecordedBatch(NamedTuple):
    number: int
    origins: list[Origin]


@dataclass
class RecordedPass:
    _data: mmap.mmap
    number: int
    seed: int
    worker_seed: int
    was_shared: bool
    layers: int = 0
    """The keys are those of the dataset under this many subsets."""
    first_batch: str | None = None
    """A digest of the data of the first batch."""
    is_complete: bool = False
    _frames: "array.array[int]" = field(default_factory=lambda: array.array("Q"))

    def batches(self) -> Iterator[RecordedBatch | Failure]:
        """Each batch in the order of delivery, or its error if the recorded job lost it."""
        number, origins, block = 0, [], Origin([], [])
        for offset in self._frames:
            head, payload, _ = _frame_at(self._data, offset)
            kind = head & 7
            if kind == _NUMBER:
                number = head >> 4
            elif kind == _NOTE:
                lost = json.loads(payload)["lost"]
                lineage = [(module, name) for module, name in lost["lineage"]]
                yield Failure(lost["report"], lost["report"], lineage, b"")
            elif kind == _BLOCK:
                keys = np.frombuffer(payload[8:], "<i8").tolist()
                block = Origin(keys, [int.from_bytes(payload[:8], "little")] * len(keys))
            elif kind == _PICK:
                origins.append(block._replace(rows=np.frombuffer(payload, "<u4").tolist()))
            else:
                rows = np.frombuffer(payload, _ROW if kind == _ROWS else _WIDE_ROW)
                origins.append(Origin(rows["key"].tolist(), rows["seed"].tolist()))
            if head & _ENDS_BATCH:
                yield RecordedBatch(number, origins)
                number, origins = number + 1, []


def read(path: Path) -> tuple[Note, list[RecordedPass]]:
    """The header and the passes, as far as the file is whole."""
    name = f"replay={str(path)!r}"
    try:
        with open(path, "rb") as file:
            is_record, line = file.read(len(_MAGIC)) == _MAGIC, file.readline(_MAX_HEADER_BYTES)
            header = json.loads(line) if is_record else None
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise InvalidArgument(f"{name} cannot be read: {error}") from error
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise InvalidArgument(f"{name} is not a record, or its header is damaged")
    if header.get("format") != FORMAT:
        raise InvalidArgument(
            f"{name} has format {header.get('format')!r:.20}, and this release reads up to {FORMAT}"
        )
    passes: dict[int, RecordedPass] = {}
    # A frame that makes no sense is damage that its checksum missed, and ends the record too.
    with contextlib.suppress(LookupError, TypeError, ValueError, RecursionError):
        _index(data, len(_MAGIC + line), passes)
    return header, list(passes.values())


def _index(data: mmap.mmap, offset: int, passes: dict[int, RecordedPass]) -> None:
    crc, ordinal = zlib.crc32(data[:offset]), -1
    while offset < len(data):
        head, payload, end = _frame_at(data, offset)
        crc = zlib.crc32(data[offset:end], crc)
        if data[end : end + 2] != (crc & 0xFFFF).to_bytes(2, "little"):
            return
        note = json.loads(payload) if head & 7 == _NOTE else None
        if note is not None:
            ordinal = note["pass"]
            if begin := note.get("begin"):
                passes[ordinal] = RecordedPass(data, **begin)
            passes[ordinal].is_complete |= "end" in note
            passes[ordinal].first_batch = note.get("first_batch", passes[ordinal].first_batch)
        if note is None or "lost" in note:
            passes[ordinal]._frames.append(offset)
        offset = end + 2


def _frame_at(data: mmap.mmap, offset: int) -> tuple[int, bytes, int]:
    """A frame's head and payload, and where its checksum is."""
    head = 0
    for shift in range(0, 63, 7):
        head |= (data[offset] & 0x7F) << shift
        offset += 1
        if data[offset - 1] < 0x80:
            break
    end = offset + (head >> 4) * _ITEM_BYTES[head & 7]
    return head, data[offset:end], end

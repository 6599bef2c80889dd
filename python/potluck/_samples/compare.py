"""The one equality of prepared samples, for the probe, the audit, rechecks and records.

Samples count by their data, and either may have been through pickle. Integers, text and bytes must
be equal. Two floats are equal if they differ by at most 8 times their type's epsilon (2 times, for
16 bits), relative to the larger of the two. In an array, a value near zero may also be off by 8
epsilons of the array's median nonzero magnitude, because a subtraction leaves the rounding error
of its operands. That allowance is never wider than float32's. NaN equals NaN.
"""

import contextlib
import hashlib
import math
import reprlib
import sys
from collections import deque
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from potluck._native import PlainHasher, digest_array
from potluck._objects import data, libraries
from potluck._objects.traversal import Parts, Remark, Visitor
from potluck._samples.pickling import in_memory_order
from potluck._support.loaded import is_instance, loaded
from potluck._support.log import printable

# A sample with more parts than this counts as unreadable. An array is one part, and so is a list
# of equal integers or strings.
_MAX_PARTS = 1_000_000
_EPSILONS, _EPSILONS_IN_16_BITS = 8, 2
_FLOAT32_EPSILON = 2.0**-23
# Masks are filled with values near the limit of their type, which say nothing about rounding.
_MASK_MAGNITUDE = 1e18
_LEAVES = (*data.SCALARS, np.generic)


@dataclass(frozen=True)
class Difference:
    path: str
    """Where the samples differ, such as `sample["image"]`."""
    detail: str
    """How they differ, in a few printable words."""
    is_structural: bool
    """True if the type, keys, dtype or number of dimensions differ, or if the part cannot be read.
    False if only values or lengths do."""
    gap: float = field(default=math.inf, compare=False)
    """For finite floats, the largest gap between two values."""
    magnitude: float = field(default=0.0, compare=False)
    """For finite floats, the largest magnitude on our side."""


def differences(ours: Any, theirs: Any, root: str = "sample") -> list[Difference]:
    """Every place in which the two samples differ, in the order of their parts."""
    comparison = _Comparison()
    comparison.visit((ours, theirs), label=root)
    too_many = Difference(root, f"has more than {_MAX_PARTS:,} parts", True)
    return comparison.found + [too_many] * (comparison.room < 0)


def sample_digest(sample: object) -> bytes:
    """For a sample that is not at hand when it is compared. A digest cannot allow for rounding."""
    digest = _Digest()
    digest.visit(sample)
    return digest.hash.digest()


def quick_digests(samples: list[Any]) -> list[bytes]:
    """Like `sample_digest`, but fast enough for every sample of a stream. None is ever stored."""
    hasher = PlainHasher(set(), _as_plain_data, sys.maxsize)
    return [hasher.digest(sample) or sample_digest(sample) for sample in samples]


def _as_plain_data(value: Any) -> tuple[object, ...]:
    if type(value) is loaded("torch", "Tensor") and not vars(value):
        # This way is several times quicker, for the tensors that NumPy can view.
        with contextlib.suppress(TypeError, RuntimeError):
            return "Tensor", _array_as_plain_data(value.numpy())
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return "ndarray", _array_as_plain_data(value)
    if simple := data.simplify(value):
        return simple
    kind, leaf, parts, _ = _content(value)
    if isinstance(leaf, np.ndarray):
        leaf = _array_as_plain_data(leaf)
    elif isinstance(leaf, set | frozenset | complex):
        leaf = sample_digest(leaf)
    return kind, leaf, parts


def _array_as_plain_data(array: Any) -> tuple[object, ...]:
    """An array is read in the order of its memory, which needs no copy."""
    array, axes = in_memory_order(array) or (array, None)
    return array.dtype.str, array.shape, axes, digest_array(array.ravel().view(np.uint8))


class _Content(NamedTuple):
    """What counts of one value."""

    kind: str
    """Values of different kinds differ in structure."""
    leaf: Any = None
    """A scalar, a set or an array."""
    parts: dict[str, Any] | None = None
    epsilon: float | None = None
    """For floats that NumPy has no type for, and that were widened."""


def _content(value: Any) -> _Content:
    # A class counts by its name, since in a Ray actor it is a copy.
    cls, kind = type(value), type(value).__name__
    if cls in data.SCALARS or isinstance(value, set | frozenset):
        return _Content(kind, value)
    if cls in (bytearray, memoryview):
        return _Content(kind, bytes(value))
    if isinstance(value, np.ndarray | np.generic):
        return _array_content(
            "ndarray" if cls in (np.ndarray, np.memmap) else f"numpy.{kind}", value
        )
    if is_instance(value, "torch", "Tensor"):
        return _tensor_content(kind, value)
    if is_instance(value, "PIL.Image", "Image"):
        return _Content(f"PIL.Image in mode {value.mode}", parts=dict(data.image_parts(value)))
    if isinstance(value, type | FunctionType):
        return _Content(f"{kind} {value.__qualname__}")
    if isinstance(value, data.CONTAINERS):
        if isinstance(value, dict):
            parts = {_key_label(key): item for key, item in dict.items(value)}
        else:
            parts = dict(data.items(value))
        return _Content(kind, parts=parts | dict(data.labelled(data.attributes(value))))
    if isinstance(pickled := data.pickled_parts(value), str):
        return _Content(kind, pickled)
    return _Content(kind, parts={"": pickled[0][1], **dict(pickled[1:])})


def _array_content(kind: str, value: Any) -> _Content:
    array = np.asarray(value)
    if isinstance(value, np.ma.MaskedArray):
        return _Content(kind, parts={".mask": np.ma.getmaskarray(value), "": array})
    if array.dtype.names:
        return _Content(kind, parts={f'["{name}"]': array[name] for name in array.dtype.names})
    if array.dtype.kind in "OT":
        return _Content(kind, parts={".shape": array.shape, ".flat": array.ravel().tolist()})
    # The width of a string is a length, and pickling may change the order of bytes.
    items = {"U": "text", "S": "bytes"}.get(array.dtype.kind, array.dtype.name)
    return _Content(f"{kind} of {items}", array)


def _tensor_content(kind: str, value: Any) -> _Content:
    tensor = data.plain_tensor(value)
    kind = f"{kind} of {tensor.dtype} ({tensor.layout})"
    attributes = dict(data.labelled(vars(value)))
    for name in attributes.keys() & {"._applied_operations", "._pending_operations"}:
        attributes[name] = libraries.without_addresses(attributes[name])
    if dense := data.dense_parts(tensor):
        return _Content(kind, parts=dict(dense) | attributes)
    if not tensor.is_floating_point() or tensor.element_size() >= 4:
        return _Content(kind, tensor.numpy(force=True), attributes)
    # One step of an 8-bit float is a real difference.
    epsilon = sys.modules["torch"].finfo(tensor.dtype).eps if tensor.element_size() == 2 else 0.0
    return _Content(kind, tensor.float().numpy(force=True), attributes, epsilon)


def _key_label(key: object) -> str:
    return f'["{str.__str__(key)}"]' if isinstance(key, str) else f"[{key!r}]"


def _in_words(label: str) -> str:
    if label.startswith("["):
        return f"key {label[2:-2]!r}" if label.startswith('["') else f"key {label[1:-1]}"
    return f"attribute {label[1:]!r}"


def _is_flat_list(value: Any) -> bool:
    """Lists of tokens are long, and can be handled as a whole."""
    kinds = set(map(type, value)) if type(value) in (list, tuple) else set()
    return len(kinds) == 1 and kinds <= data.SCALARS


class _Comparison(Visitor):
    """Each value that it visits is a pair of our part and theirs."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Difference] = []
        self.room = _MAX_PARTS
        self._pairs: dict[tuple[int, int], object] = {}

    def enter(self, label: str, value: Any) -> Parts | None:
        self.room -= 1
        key = id(value[0]), id(value[1])
        if self.room < 0 or (key in self._pairs and not isinstance(value[0], _LEAVES)):
            return None
        # This holds the objects too, so that the id of a temporary one is not reused.
        self._pairs[key] = value
        return self._compare(*value)

    def note(self, remark: Remark) -> None:
        self._differs("cannot be read", True)

    def _differs(self, detail: str, is_structural: bool = False, **sizes: float) -> None:
        path = printable("".join(self.labels()))
        self.found.append(Difference(path, printable(detail), is_structural, **sizes))

    def _compare(self, ours: Any, theirs: Any) -> Parts:
        are_flat = _is_flat_list(ours) and _is_flat_list(theirs)
        if are_flat and type(ours[0]) is type(theirs[0]) and ours == theirs:
            return
        here, there = _content(ours), _content(theirs)
        if here.kind != there.kind:
            return self._differs(f"type {here.kind} against {there.kind}", True)
        if isinstance(ours, FunctionType) and ours is not theirs:
            self._differs("cannot be read (a function)", True)
        elif isinstance(here.leaf, np.ndarray):
            self._compare_arrays(here.leaf, there.leaf, here.epsilon)
        elif here.leaf != there.leaf and isinstance(ours, float | complex):
            self._compare_arrays(np.asarray(ours), np.asarray(theirs), None)
        elif here.leaf != there.leaf:
            self._differs(f"{_brief(here.leaf)} against {_brief(there.leaf)}")
        our_parts, their_parts = here.parts or {}, there.parts or {}
        if only := sorted(our_parts.keys() ^ their_parts.keys()):
            if isinstance(ours, list | tuple | deque) and len(ours) != len(theirs):
                self._differs(f"length {len(ours)} against {len(theirs)}")
            else:
                where = "only here" if only[0] in our_parts else "missing here"
                self._differs(f"{_in_words(only[0])} is {where}", True)
        for label in filter(their_parts.__contains__, our_parts):
            yield label, (our_parts[label], their_parts[label])

    def _compare_arrays(self, ours: Any, theirs: Any, epsilon: float | None) -> None:
        if ours.shape != theirs.shape:
            return self._differs(
                f"shape {ours.shape} against {theirs.shape}", ours.ndim != theirs.ndim
            )
        kind = ours.dtype.kind
        # NaN and NaT are not equal to themselves, but their bytes are.
        if np.array_equal(ours, theirs) or ours.tobytes() == theirs.tobytes():
            return
        if kind in "fc" and _are_close(ours, theirs, epsilon):
            return
        detail, sizes = "values differ", {}
        if kind in "iufc":
            with np.errstate(all="ignore"):
                wide = np.complex128 if kind == "c" else np.longdouble
                gaps = np.asarray(np.abs(ours.astype(wide) - theirs.astype(wide)))
            gap = float(gaps[gaps > 0].max(initial=0))
            detail = f"values differ by up to {gap:.3g}" if gap else "NaN against a number"
            if kind in "fc" and np.isfinite(gaps).all():
                sizes = {"gap": gap, "magnitude": float(np.abs(ours).max())}
        if ours.ndim == 0:
            detail = f"{_brief(ours.item())} against {_brief(theirs.item())}"
        self._differs(detail, False, **sizes)


class _Digest(Visitor):
    def __init__(self) -> None:
        super().__init__()
        self.hash = hashlib.blake2b(digest_size=16)
        self._room = _MAX_PARTS

    def enter(self, label: str, value: Any) -> Parts | None:
        self._room -= 1
        self.hash.update(ascii((len(self.path), label)).encode())
        is_cycle = any(step.value is value for step in self.path[1:])
        return None if is_cycle or self._room < 0 else self._add(value)

    def _add(self, value: Any) -> Parts:
        kind, leaf, parts, _ = _Content("list", value) if _is_flat_list(value) else _content(value)
        if isinstance(leaf, np.ndarray):
            self.hash.update(leaf.tobytes())
            leaf = leaf.shape
        elif isinstance(leaf, set | frozenset):
            leaf = sorted(map(ascii, leaf))
        self.hash.update(ascii((kind, hex(leaf) if type(leaf) is int else leaf)).encode())
        yield from (parts or {}).items()


def _are_close(ours: Any, theirs: Any, epsilon: float | None) -> bool:
    epsilon = float(np.finfo(ours.dtype).eps) if epsilon is None else epsilon
    wide = np.promote_types(ours.dtype, np.float64)
    ours, theirs = ours.astype(wide).ravel(), theirs.astype(wide).ravel()
    with np.errstate(all="ignore"):
        smaller = np.minimum(np.abs(ours), np.abs(theirs))
        ordinary = smaller[(smaller > 0) & (smaller < _MASK_MAGNITUDE)]
        typical = np.median(ordinary) if ordinary.size else 0.0
        epsilons = _EPSILONS_IN_16_BITS if epsilon > _FLOAT32_EPSILON else _EPSILONS
        allowed = np.maximum(
            epsilons * epsilon * np.maximum(np.abs(ours), np.abs(theirs)),
            _EPSILONS * min(epsilon, _FLOAT32_EPSILON) * typical,
        )
        gaps = np.abs(ours - theirs)
        is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        return bool(np.all(is_same | (np.isfinite(gaps) & (gaps <= allowed))))


def _brief(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    return reprlib.repr(value)

"""Compares two prepared samples by their data. Either may have been through pickle.

Integers, text and bytes must be equal. Two floats are equal if they differ by at most 8 times
their type's epsilon (2 times, for 16 bits), relative to the larger of the two. In an array, a
value near zero may also be off by 8 epsilons of the array's median nonzero magnitude, because a
subtraction leaves the rounding error of its operands. That allowance is never wider than float32's.
NaN equals NaN.
"""

import copyreg
import itertools
import math
import reprlib
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from potluck._support.loaded import is_instance

# A sample with more parts than this counts as unreadable. An array is one part, and so is a list
# of equal integers or strings.
_MAX_PARTS = 1_000_000
_MAX_PATH = 200
_EPSILONS, _EPSILONS_IN_16_BITS = 8, 2
_FLOAT32_EPSILON = 2.0**-23
# Masks are filled with values near the limit of their type, which say nothing about rounding.
_MASK_MAGNITUDE = 1e18
_EXACT = (int, bool, str, bytes, type(None))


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
    found: list[Difference] = []
    pending = [_Pair(root, ours, theirs)]
    # This holds the objects too, so that the address of a temporary one is not reused.
    seen: dict[tuple[int, int], _Pair] = {}
    room = _MAX_PARTS
    while pending:
        pair = pending.pop()
        if not isinstance(pair.ours, (*_EXACT, float, np.generic)):
            key = id(pair.ours), id(pair.theirs)
            if key in seen:
                continue
            seen[key] = pair
        try:
            results = list(itertools.islice(_compare(pair), room + 1))
        except Exception as error:
            results = [pair.differs(f"cannot be read ({type(error).__name__})", True)]
        room -= len(results)
        if room < 0:
            return [*found, Difference(root, f"has more than {_MAX_PARTS:,} parts", True)]
        found += [result for result in results if isinstance(result, Difference)]
        pending += [result for result in reversed(results) if isinstance(result, _Pair)]
    return found


class _Pair(NamedTuple):
    path: str
    ours: Any
    theirs: Any

    def part(self, step: str, ours: Any, theirs: Any) -> "_Pair":
        path = self.path + step
        if len(path) > _MAX_PATH:
            path = f"{path[: _MAX_PATH // 2]}...{path[-_MAX_PATH // 2 + 3 :]}"
        return _Pair(path, ours, theirs)

    def differs(self, detail: str, is_structural: bool = False, **sizes: float) -> Difference:
        path, detail = _printable(self.path), _printable(detail[:_MAX_PATH])
        return Difference(path, detail, is_structural, **sizes)


_Results = Iterator[Difference | _Pair]


def _compare(pair: _Pair) -> _Results:
    _, ours, theirs = pair
    if _kind(ours) != _kind(theirs):
        yield pair.differs(f"type {_kind(ours)} against {_kind(theirs)}", True)
    elif type(ours) in _EXACT:
        if ours != theirs:
            yield pair.differs(f"{_brief(ours)} against {_brief(theirs)}")
    elif type(ours) in (float, complex) or isinstance(ours, np.generic):
        if type(ours) is not float or ours != theirs:
            yield from _arrays(pair, np.asarray(ours), np.asarray(theirs))
    elif isinstance(ours, np.ndarray):
        yield from _ndarrays(pair)
    elif is_instance(ours, "torch", "Tensor"):
        yield from _tensors(pair)
        yield from _attributes(pair, vars(ours), vars(theirs))
    elif is_instance(ours, "PIL.Image", "Image"):
        yield from _images(pair)
    elif type(ours) is dict:
        yield from _mappings(pair, ours, theirs)
    elif type(ours) in (list, tuple):
        yield from _sequences(pair, ours, theirs)
    elif isinstance(ours, tuple) and hasattr(ours, "_fields"):
        fields = (dict(zip(each._fields, each, strict=True)) for each in (ours, theirs))
        yield from _attributes(pair, *fields)
    elif isinstance(ours, set | frozenset):
        if set(ours) != set(theirs):
            yield pair.differs("members differ")
    elif type(ours) in (bytearray, memoryview):
        yield pair.part("", bytes(ours), bytes(theirs))
    elif isinstance(ours, type | types.FunctionType):
        if ours.__qualname__ != theirs.__qualname__:
            yield pair.differs(f"{ours.__qualname__} against {theirs.__qualname__}", True)
        elif ours is not theirs and not isinstance(ours, type):
            yield pair.differs("cannot be read (a function)", True)
    else:
        yield from _objects(pair)


def _kind(value: Any) -> str:
    """The name of a value's class. The class itself may be a copy, as it is in a Ray actor."""
    if is_instance(value, "PIL.Image", "Image"):
        return "PIL.Image"
    if type(value) in (np.ndarray, np.memmap):
        return "ndarray"
    if isinstance(value, np.generic):
        return f"numpy.{type(value).__name__}"
    return type(value).__name__


def _sequences(pair: _Pair, ours: Any, theirs: Any) -> _Results:
    if len(ours) != len(theirs):
        yield pair.differs(f"length {len(ours)} against {len(theirs)}")
    kinds = {*map(type, ours), *map(type, theirs)}
    if len(kinds) == 1 and kinds <= {*_EXACT, float} and ours == theirs:
        return
    for position, items in enumerate(zip(ours, theirs, strict=False)):
        yield pair.part(f"[{position}]", *items)


def _mappings(pair: _Pair, ours: dict[Any, Any], theirs: dict[Any, Any]) -> _Results:
    yield from _names(pair, "key", ours, theirs)
    for key, item in ours.items():
        if key in theirs and not (key == "id" and _is_monai_trace(pair.path, ours)):
            text = f'"{str.__str__(key)[:60]}"' if isinstance(key, str) else _brief(key)
            yield pair.part(f"[{text}]", item, theirs[key])


def _is_monai_trace(path: str, entries: dict[Any, Any]) -> bool:
    """Whether this is MONAI's record of a transform, whose `id` is the transform's address."""
    is_in_history = "applied_operations" in path or "pending_operations" in path
    return isinstance(entries.get("class"), str) and (is_in_history or "orig_size" in entries)


def _attributes(pair: _Pair, ours: dict[str, Any], theirs: dict[str, Any]) -> _Results:
    yield from _names(pair, "attribute", ours, theirs)
    for name, item in ours.items():
        if name in theirs:
            yield pair.part(f".{name}", item, theirs[name])


def _names(pair: _Pair, noun: str, ours: dict[Any, Any], theirs: dict[Any, Any]) -> _Results:
    if only := [name for name in ours if name not in theirs]:
        yield pair.differs(f"{noun} {_brief(only[0])} is only here", True)
    elif only := [name for name in theirs if name not in ours]:
        yield pair.differs(f"{noun} {_brief(only[0])} is missing here", True)


def _objects(pair: _Pair) -> _Results:
    """Compare what each object hands to pickle, which is the same before and after pickling."""
    ours, theirs = _reduced(pair.ours), _reduced(pair.theirs)
    yield pair.part("", ours.arguments, theirs.arguments)
    yield from _sequences(pair, ours.items, theirs.items)
    yield from _mappings(pair, ours.entries, theirs.entries)
    yield from _attributes(pair, ours.attributes, theirs.attributes)


class _Reduced(NamedTuple):
    arguments: object
    items: list[Any]
    entries: dict[Any, Any]
    attributes: dict[str, Any]


def _reduced(value: Any) -> _Reduced:
    reducer = copyreg.dispatch_table.get(type(value))
    recipe: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return _Reduced(recipe, [], {}, {})
    parts: list[Any] = [*recipe, None, None, None]
    build, arguments, state, items, entries = parts[:5]
    # Pickle gives the state of an object with slots as a pair of its dict and its slots.
    if type(state) is tuple and len(state) == 2 and all(map(_is_attributes, state)):
        state = (state[0] or {}) | (state[1] or {})
    return _Reduced(
        (*arguments, getattr(build, "__qualname__", None)),
        list(itertools.islice(items or (), _MAX_PARTS + 1)),
        dict(itertools.islice(entries or (), _MAX_PARTS + 1)),
        (state or {}) if _is_attributes(state) else {"__getstate__()": state},
    )


def _is_attributes(state: object) -> bool:
    return state is None or (type(state) is dict and all(type(name) is str for name in state))


def _images(pair: _Pair) -> _Results:
    _, ours, theirs = pair
    if ours.mode != theirs.mode:
        yield pair.differs(f"mode {ours.mode} against {theirs.mode}", True)
    elif ours.size != theirs.size:
        yield pair.differs(f"size {ours.size} against {theirs.size}")
    else:
        yield from _arrays(pair, np.asarray(ours), np.asarray(theirs))
        yield pair.part(".getpalette()", ours.getpalette(), theirs.getpalette())
        transparency = (image.info.get("transparency") for image in (ours, theirs))
        yield pair.part('.info["transparency"]', *transparency)


def _ndarrays(pair: _Pair) -> _Results:
    _, ours, theirs = pair
    if isinstance(ours, np.ma.MaskedArray):
        yield pair.part(".mask", np.ma.getmaskarray(ours), np.ma.getmaskarray(theirs))
    yield from _arrays(pair, np.asarray(ours), np.asarray(theirs))


def _tensors(pair: _Pair) -> _Results:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunctionSubclass():
        ours, theirs = pair.ours.detach(), pair.theirs.detach()
    for aspect in ("dtype", "layout", "is_nested", "is_meta"):
        if (here := getattr(ours, aspect)) != (there := getattr(theirs, aspect)):
            yield pair.differs(f"{aspect} {here} against {there}", True)
            return
    if ours.is_nested:
        yield pair.part("", ours.unbind(), theirs.unbind())
    elif ours.shape != theirs.shape:
        yield _shapes(pair, tuple(ours.shape), tuple(theirs.shape))
    elif ours.is_quantized:
        yield pair.part("", ours.dequantize(), theirs.dequantize())
    elif ours.layout != torch.strided:
        ours, theirs = ours.to_sparse().coalesce(), theirs.to_sparse().coalesce()
        yield pair.part(".indices()", ours.indices(), theirs.indices())
        yield pair.part(".values()", ours.values(), theirs.values())
    elif not ours.is_meta:
        epsilon = None
        if ours.is_floating_point() and ours.element_size() < 4:
            # NumPy lacks most of these types. One step of an 8-bit float is a real difference.
            epsilon = torch.finfo(ours.dtype).eps if ours.element_size() == 2 else 0.0
            ours, theirs = ours.float(), theirs.float()
        yield from _arrays(pair, ours.numpy(force=True), theirs.numpy(force=True), epsilon)


def _shapes(pair: _Pair, ours: tuple[int, ...], theirs: tuple[int, ...]) -> Difference:
    return pair.differs(f"shape {ours} against {theirs}", len(ours) != len(theirs))


def _arrays(pair: _Pair, ours: Any, theirs: Any, epsilon: float | None = None) -> _Results:
    kind = ours.dtype.kind
    if _dtype_name(ours.dtype) != _dtype_name(theirs.dtype):
        yield pair.differs(f"dtype {ours.dtype} against {theirs.dtype}", True)
    elif ours.shape != theirs.shape:
        yield _shapes(pair, ours.shape, theirs.shape)
    elif ours.dtype.names:
        for name in ours.dtype.names:
            yield pair.part(f'["{name}"]', ours[name], theirs[name])
    elif kind in "OT":
        yield pair.part(".flat", ours.ravel().tolist(), theirs.ravel().tolist())
    elif _are_equal(ours, theirs) or (kind in "fc" and _are_close(ours, theirs, epsilon)):
        return
    elif kind in "iufc":
        with np.errstate(all="ignore"):
            wide = np.complex128 if kind == "c" else np.longdouble
            gaps = np.asarray(np.abs(ours.astype(wide) - theirs.astype(wide)))
        gap = float(gaps[gaps > 0].max(initial=0))
        detail = f"values differ by up to {gap:.3g}" if gap else "NaN against a number"
        if ours.ndim == 0:
            detail = f"{_brief(ours.item())} against {_brief(theirs.item())}"
        if kind in "fc" and np.isfinite(gaps).all():
            yield pair.differs(detail, gap=gap, magnitude=float(np.abs(ours).max()))
        else:
            yield pair.differs(detail)
    elif ours.ndim == 0:
        yield pair.differs(f"{_brief(ours.item())} against {_brief(theirs.item())}")
    else:
        yield pair.differs("values differ")


def _dtype_name(dtype: Any) -> str:
    """The width of a string is a length, and pickling may change the order of bytes."""
    if dtype.names:
        return str([(name, _dtype_name(dtype[name])) for name in dtype.names])
    return str(dtype.kind if dtype.kind in "SU" else dtype.name)


def _are_equal(ours: Any, theirs: Any) -> bool:
    """NaN and NaT are not equal to themselves, but their bytes are."""
    return bool(np.array_equal(ours, theirs) or ours.tobytes() == theirs.tobytes())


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


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)[1:-1]

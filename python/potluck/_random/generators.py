"""The kinds of random generator that Potluck knows: how to seed one, and to keep its state."""

import ctypes
import random
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

# NumPy imports this on first use, which would otherwise be once in each worker.
import numpy.random

from potluck._samples.codec import DATA_ONLY

LOW_32 = 0xFFFF_FFFF
# Any odd increment selects a full-period stream; the seed picks the place in it.
_PCG_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F
# NumPy's Mersenne Twister is 624 words and a position.
_TWISTER_BYTES = 625 * 4


class Generator(NamedTuple):
    """One generator, behind an interface that is the same for every library."""

    source: Any
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    """The state is plain data, so it can be stored."""
    set_state: Callable[[Any], object]
    signature: Callable[[], object]
    """A value that changes with every draw, and takes far less time to get than the state."""


def global_generators() -> list[Generator]:
    """Python's, NumPy's, and torch's if that is imported."""
    sources = _global_sources()
    return list(_adapt_all(tuple(sources), tuple(map(_bits_of, sources))))


@lru_cache(maxsize=1)
def _adapt_all(sources: tuple[Any, ...], bits: object) -> tuple[Generator, ...]:
    """`bits` is a part of the key, because a script can give NumPy's generator other ones."""
    return tuple(map(_adapt, sources))


def of_devices() -> list[Generator]:
    """torch's generators for CUDA, once this process uses it."""
    torch = sys.modules.get("torch")
    is_in_use = torch and torch.cuda.is_initialized()
    return list(map(_adapt, torch.cuda.default_generators)) if torch and is_in_use else []


def held(sources: Iterable[Any]) -> list[Generator]:
    """These generators, without the global ones and those that have no state."""
    known = set(map(id, _global_sources()))
    return [
        _adapt(source)
        for source in sources
        if id(source) not in known and not isinstance(source, random.SystemRandom)
    ]


def packed_state(generator: Generator) -> bytes:
    """Equal states give equal bytes. There are none if the state cannot be read or stored."""
    try:
        return DATA_ONLY.dumps(generator.get_state(), canonical=True)
    except Exception:
        # It may be a subclass of the user's, or belong to a device that a worker cannot reach.
        return b""


def _global_sources() -> list[Any]:
    sources = [random.random.__self__, np.random.mtrand._rand]  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        sources.append(torch.default_generator)
    return sources


def _adapt(source: Any) -> Generator:
    if isinstance(source, random.Random):
        fields = _fields_of(source, random.Random.__mro__[1])
        return Generator(
            source,
            source.seed,
            source.getstate,
            source.setstate,
            lambda: (fields.raw, vars(source).get("gauss_next")),
        )
    if isinstance(source, np.random.RandomState):
        # The object's own fields hold the normal deviate that it keeps for its next draw.
        fields, bits = _fields_of(source, np.random.RandomState), _bits_signature(source)
        get_state = partial(source.get_state, legacy=False)
        seed = partial(_seed_legacy, source)
        return Generator(source, seed, get_state, source.set_state, lambda: (fields.raw, bits()))
    if isinstance(source, np.random.Generator | np.random.BitGenerator):
        inner = _bits_of(source)
        get_state, set_state = partial(getattr, inner, "state"), partial(setattr, inner, "state")
        seed = partial(_seed_bits, inner)
        return Generator(source, seed, get_state, set_state, _bits_signature(source))

    def torch_state() -> bytes:
        return source.get_state().numpy().tobytes()  # type: ignore[no-any-return]

    def set_torch_state(state: bytes) -> None:
        source.set_state(sys.modules["torch"].from_numpy(np.frombuffer(state, np.uint8).copy()))

    return Generator(source, source.manual_seed, torch_state, set_torch_state, torch_state)


def _fields_of(source: object, compiled_class: type) -> "ctypes.Array[ctypes.c_char]":
    """The memory of a compiled object, after its reference count and type. It is only compared."""
    start = object.__basicsize__
    return (ctypes.c_char * (compiled_class.__basicsize__ - start)).from_address(id(source) + start)


def _bits_of(source: Any) -> Any:
    return getattr(source, "_bit_generator", source)


def _bits_signature(source: Any) -> Callable[[], object]:
    bits = _bits_of(source)
    if type(bits) is not np.random.MT19937:
        return lambda: repr(bits.state)
    words = (ctypes.c_char * _TWISTER_BYTES).from_address(bits.ctypes.state_address)
    # Naming `bits` keeps that memory alive.
    return lambda: (bits, words.raw)


def _seed_legacy(source: Any, word: int) -> None:
    if isinstance(bits := _bits_of(source), np.random.MT19937):
        source.seed(word & LOW_32)
    else:
        # Through `set_state`, which also forgets a cached normal deviate.
        source.set_state(type(bits)(word).state)


def _seed_bits(bits: Any, word: int) -> None:
    if type(bits) is np.random.PCG64:
        # The default kind. Setting its state is several times faster than making a new one.
        state: Any = {"state": word << 64 | word, "inc": _PCG_INCREMENT}
        bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = type(bits)(word).state


def draw_from_opencv(opencv: Any) -> int:
    return int(opencv.randu(np.zeros(1, np.int32), 0, 2**31 - 1).item())

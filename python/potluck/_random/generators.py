"""Every kind of random generator that Potluck knows: how to seed one, keep its state, and tell
that it was drawn from. No other module asks which library a generator belongs to.

Python, NumPy and torch each have a *global* generator, and the user's objects may *hold* more.
OpenCV has a global one too, but cannot report its state, so it has functions of its own here.
"""

import contextlib
import ctypes
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

# NumPy imports this on first use, which would otherwise be once in each worker.
import numpy.random

from potluck._support.loaded import loaded

_KINDS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
_LOW_32 = 0xFFFF_FFFF
# A dataset may return `torch.initial_seed()`, which must then fit a tensor of int64.
_LOW_63 = (1 << 63) - 1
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


Place = tuple[str, int]
"""A generator's group ("global", "held" or "device"), and its number in that group."""
PYTHON, NUMPY, TORCH = (("global", number) for number in range(3))
Signatures = dict[Place, object]


class Generators(dict[Place, Generator]):
    """The global generators and some held ones, by a place that is the same in every process."""

    def __init__(self, held: Iterable[Any] = (), with_devices: bool = False) -> None:
        sources = _global_sources()
        self.update(_adapt_globals(tuple(sources), tuple(map(_bits_of, sources))))
        known = set(map(id, sources))
        self.held = [it for it in held if id(it) not in known and not is_stateless(it)]
        for group, members in (
            ("held", self.held),
            ("device", _of_devices() if with_devices else ()),
        ):
            for number, source in enumerate(members):
                self[group, number] = _adapt(source)

    def signatures(self) -> Signatures:
        return {place: generator.signature() for place, generator in self.items()}

    def moved_since(self, signatures: Signatures) -> list[Place]:
        """Those that have been drawn from or seeded."""
        return [place for place, it in self.items() if it.signature() != signatures.get(place)]

    def lacks_some(self) -> bool:
        """Whether there are new generators by now, since torch was imported or CUDA started."""
        has_devices = ("device", 0) in self
        return (TORCH in self, has_devices) != ("torch" in sys.modules, bool(_of_devices()))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Puts every generator back as it was, on leaving the block."""
        with contextlib.ExitStack() as restore:
            for generator in self.values():
                restore.callback(generator.set_state, generator.get_state())
            yield


def is_generator(cls: type) -> bool:
    # The check goes through `type`, so that no metaclass of the user's has a say.
    kinds = *_KINDS, loaded("torch", "Generator")
    return any(type.__subclasscheck__(kind, cls) for kind in kinds if kind)


def is_stateless(source: object) -> bool:
    """Whether it takes every number from the system, so that no draw shows."""
    return isinstance(source, random.SystemRandom)


def seed_globals(words: Sequence[int], with_devices: bool) -> None:
    """Seeds Python, NumPy, torch and OpenCV from the first four of these 64-bit words."""
    random.seed(words[0])
    np.random.seed(words[1] & _LOW_32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(words[2] & _LOW_63)
        if with_devices and torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(words[2] & _LOW_63)
    seed_opencv(words[3] >> 33)


def seed_as_torch(base_seed: int, worker: int) -> None:
    """Seeds the three generators that torch's loader seeds in a worker, with its numbers."""
    random.seed(base_seed + worker)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & _LOW_32, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


def seed_opencv(seed: int | None) -> None:
    if seed is not None and (opencv := sys.modules.get("cv2")):
        opencv.setRNGSeed(seed)


def draw_from_opencv() -> int | None:
    opencv = sys.modules.get("cv2")
    return int(opencv.randu(np.zeros(1, np.int32), 0, 2**31 - 1).item()) if opencv else None


def sampler_states(of_torch: dict[str, Any]) -> dict[str, bytes]:
    """The states that a sampler may draw from: Python's, NumPy's, and those of these generators
    of torch's. A loader's stored state holds them, so their form must stay."""
    states = {"python": np.array(random.getstate()[1], "<u4").tobytes()}
    numpy_state = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        words = numpy_state["state"]
        states["numpy"] = np.append(words["key"], words["pos"]).astype("<u4").tobytes()
    return states | {name: _adapt(source).get_state() for name, source in of_torch.items()}


def set_sampler_states(of_torch: dict[str, Any], states: dict[str, bytes]) -> None:
    if "python" in states:
        random.setstate((3, tuple(np.frombuffer(states["python"], "<u4").tolist()), None))
    if "numpy" in states:
        words = np.frombuffer(states["numpy"], "<u4")
        np.random.set_state(("MT19937", words[:-1], int(words[-1]), 0, 0.0))
    for name in filter(states.__contains__, of_torch):
        _adapt(of_torch[name]).set_state(states[name])


@lru_cache(maxsize=1)
def _adapt_globals(sources: tuple[Any, ...], bits: object) -> dict[Place, Generator]:
    """`bits` is a part of the key, because a script can give NumPy's generator other ones."""
    return dict(zip((PYTHON, NUMPY, TORCH), map(_adapt, sources), strict=False))


def _of_devices() -> list[Any]:
    """torch's generators for CUDA, once this process uses it."""
    torch = sys.modules.get("torch")
    return list(torch.cuda.default_generators) if torch and torch.cuda.is_initialized() else []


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
        source.seed(word & _LOW_32)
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

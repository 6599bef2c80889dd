"""Seeds every random generator that dataset code can draw from."""

import contextlib
import hashlib
import random
import secrets
import struct
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

# NumPy imports this on first use, which would otherwise be once in each worker.
import numpy.random

from potluck._fingerprint import held_generators

_LOW_32 = 0xFFFF_FFFF
# A dataset may return `torch.initial_seed()`, which must then fit a tensor of int64.
_LOW_63 = (1 << 63) - 1
# Any odd increment selects a full-period stream; the seed picks the place in it.
_PCG_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F


def mix(*parts: int | str) -> int:
    """Derive a 63-bit seed. Stored states and records depend on this staying as it is."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class Seeder:
    """Seeds the global generators, and those that `roots` hold when the seeder is made."""

    def __init__(self, *roots: object, seeds_devices: bool = False) -> None:
        """A trainer must leave `seeds_devices` off, since `preserved` does not cover them."""
        self._seeds_devices = seeds_devices
        self._held = [_adapt(held) for held in _distinct(held_generators(*roots))]
        # Every generator gets a word of its own: NumPy and torch both use the Mersenne Twister,
        # and would draw the same numbers from the same seed.
        self._words = struct.Struct(f"<{4 + len(self._held)}Q")
        self._watch_seed = secrets.randbits(64)
        self._first_draws: list[object] = []

    def seed(self, seed: int) -> None:
        """Seed everything from a 64-bit integer. This runs once per sample."""
        stream = hashlib.shake_128(seed.to_bytes(8, "little")).digest(self._words.size)
        for_python, for_numpy, for_torch, for_opencv, *for_held = self._words.unpack(stream)
        random.seed(for_python)
        np.random.seed(for_numpy & _LOW_32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(for_torch & _LOW_63)
            if self._seeds_devices and torch.cuda.is_initialized():
                torch.cuda.manual_seed_all(for_torch & _LOW_63)
        if opencv := sys.modules.get("cv2"):
            opencv.setRNGSeed(for_opencv >> 33)
        for generator, word in zip(self._held, for_held, strict=True):
            generator.seed(word)

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[bool]]:
        """Yields a list that is left empty only if the block has drawn no random number."""
        if not self._first_draws:
            self.seed(self._watch_seed)
            self._first_draws = _next_draws()
        self.seed(self._watch_seed)
        has_drawn: list[bool] = []
        yield has_drawn
        if self._held or _next_draws() != self._first_draws:
            has_drawn.append(True)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Put every generator back as it was, on leaving the block."""
        generators = [*map(_adapt, _global_generators()), *self._held]
        with contextlib.ExitStack() as restore:
            for generator in generators:
                restore.callback(generator.set_state, generator.get_state())
            if opencv := sys.modules.get("cv2"):
                # OpenCV cannot report its state, so it goes on from a seed that it draws now.
                restore.callback(opencv.setRNGSeed, _draw_from(opencv))
            yield


def _draw_from(opencv: Any) -> int:
    return int(opencv.randu(np.zeros(1, np.int32), 0, 2**31 - 1).item())


def _next_draws() -> list[object]:
    torch, opencv = sys.modules.get("torch"), sys.modules.get("cv2")
    for_torch = torch and torch.rand((), dtype=torch.float64, device="cpu").item()
    return [random.random(), np.random.random(), for_torch, opencv and _draw_from(opencv)]


def _global_generators() -> list[Any]:
    generators = [random.seed.__self__, np.random.mtrand._rand]  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        generators.append(torch.default_generator)
    return generators


def _distinct(generators: list[Any]) -> list[Any]:
    """Drop the global generators, and those that have no state."""
    known = set(map(id, _global_generators()))
    return [
        generator
        for generator in generators
        if id(generator) not in known and not isinstance(generator, random.SystemRandom)
    ]


def _adapt(generator: Any) -> _Generator:
    if isinstance(generator, random.Random):
        return _Generator(generator.seed, generator.getstate, generator.setstate)
    if isinstance(generator, np.random.RandomState):
        get_state = partial(generator.get_state, legacy=False)
        return _Generator(_legacy_seeder(generator), get_state, generator.set_state)
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(generator, "bit_generator", generator)
        set_state = partial(setattr, bits, "state")
        return _Generator(partial(_seed_bits, bits), lambda: bits.state, set_state)
    return _Generator(generator.manual_seed, generator.get_state, generator.set_state)


def _legacy_seeder(generator: Any) -> Callable[[int], object]:
    bits = generator._bit_generator
    if isinstance(bits, np.random.MT19937):
        return lambda word: generator.seed(word & _LOW_32)
    # Through `set_state`, which also forgets a cached normal deviate.
    return lambda word: generator.set_state(type(bits)(word).state)


def _seed_bits(bits: Any, word: int) -> None:
    if type(bits) is np.random.PCG64:
        # The default kind. Setting its state is several times faster than making a new one.
        state: Any = {"state": word << 64 | word, "inc": _PCG_INCREMENT}
        bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = type(bits)(word).state

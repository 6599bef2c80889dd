"""Seeds every random generator that dataset code can draw from."""

import contextlib
import hashlib
import random
import secrets
import struct
import sys
from collections.abc import Iterator

import numpy as np

from potluck._fingerprint import held_generators
from potluck._random import generators
from potluck._random.generators import LOW_32, Generator, draw_from_opencv

# A dataset may return `torch.initial_seed()`, which must then fit a tensor of int64.
_LOW_63 = (1 << 63) - 1


def mix(*parts: int | str) -> int:
    """Derive a 63-bit seed. Stored states and records depend on this staying as it is."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_as_torch(base_seed: int, worker: int) -> None:
    """Seed the three generators that torch's loader seeds in a worker, with its numbers."""
    random.seed(base_seed + worker)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & LOW_32, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


class Seeder:
    """Seeds the global generators, and those that `roots` hold when the seeder is made."""

    def __init__(self, *roots: object, seeds_devices: bool = False) -> None:
        """A trainer must leave `seeds_devices` off, since `preserved` does not cover them."""
        self._seeds_devices = seeds_devices
        self._watch_seed = secrets.randbits(64)
        self._first_draws: list[object] = []
        self.hold(generators.held(held_generators(*roots)))

    def hold(self, held: list[Generator]) -> None:
        """From now on seed these, beside the global generators."""
        self.held = held
        # Every generator gets a word of its own: NumPy and torch both use the Mersenne Twister,
        # and would draw the same numbers from the same seed.
        self._words = struct.Struct(f"<{4 + len(held)}Q")

    def seed(self, seed: int) -> None:
        """Seed everything from a 64-bit integer. This runs once per sample."""
        stream = hashlib.shake_128(seed.to_bytes(8, "little")).digest(self._words.size)
        for_python, for_numpy, for_torch, for_opencv, *for_held = self._words.unpack(stream)
        random.seed(for_python)
        np.random.seed(for_numpy & LOW_32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(for_torch & _LOW_63)
            if self._seeds_devices and torch.cuda.is_initialized():
                torch.cuda.manual_seed_all(for_torch & _LOW_63)
        if opencv := sys.modules.get("cv2"):
            opencv.setRNGSeed(for_opencv >> 33)
        for generator, word in zip(self.held, for_held, strict=True):
            generator.seed(word)

    def state_digest(self) -> bytes:
        """Equal in two processes if their generators will give the same numbers."""
        every = [*generators.global_generators(), *self.held]
        return hashlib.blake2b(b"".join(map(generators.packed_state, every))).digest()

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[bool]]:
        """Yields a list that is left empty only if the block has drawn no random number."""
        if not self._first_draws:
            self.seed(self._watch_seed)
            self._first_draws = _next_draws()
        self.seed(self._watch_seed)
        has_drawn: list[bool] = []
        yield has_drawn
        if self.held or _next_draws() != self._first_draws:
            has_drawn.append(True)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Put every generator back as it was, on leaving the block."""
        every = [*generators.global_generators(), *self.held]
        with contextlib.ExitStack() as restore:
            for generator in every:
                restore.callback(generator.set_state, generator.get_state())
            if opencv := sys.modules.get("cv2"):
                # OpenCV cannot report its state, so it goes on from a seed that it draws now.
                restore.callback(opencv.setRNGSeed, draw_from_opencv(opencv))
            yield


def _next_draws() -> list[object]:
    torch, opencv = sys.modules.get("torch"), sys.modules.get("cv2")
    for_torch = torch and torch.rand((), dtype=torch.float64, device="cpu").item()
    return [random.random(), np.random.random(), for_torch, opencv and draw_from_opencv(opencv)]

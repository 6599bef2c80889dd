"""Derives seeds, and seeds every generator that a dataset can draw from with one of them."""

import contextlib
import hashlib
import secrets
import struct
from collections.abc import Iterable, Iterator
from typing import Any

from potluck._random.generators import Generators, draw_from_opencv, seed_globals, seed_opencv

_GLOBAL_WORDS = 4


def mix(*parts: int | str) -> int:
    """Derive a 63-bit seed. Stored states and records depend on this staying as it is."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class Seeder:
    """Seeds the global generators and the `held` ones."""

    def __init__(self, held: Iterable[Any] = (), *, seeds_devices: bool = False) -> None:
        """A trainer must leave `seeds_devices` off, since `preserved` does not cover them."""
        self._seeds_devices = seeds_devices
        self.hold(held)

    def hold(self, held: Iterable[Any]) -> None:
        generators = Generators(held)
        self.held = generators.held
        self._seed_held = [it.seed for (group, _), it in generators.items() if group == "held"]
        # Every generator gets a word of its own: NumPy and torch both use the Mersenne Twister,
        # and would draw the same numbers from the same seed.
        self._words = struct.Struct(f"<{_GLOBAL_WORDS + len(self.held)}Q")

    def seed(self, seed: int) -> None:
        """Seed everything from a 64-bit integer. This runs once per sample."""
        stream = hashlib.shake_128(seed.to_bytes(8, "little")).digest(self._words.size)
        words = self._words.unpack(stream)
        seed_globals(words, self._seeds_devices)
        for seed_one, word in zip(self._seed_held, words[_GLOBAL_WORDS:], strict=True):
            seed_one(word)

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[bool]]:
        """Runs the block under a new seed. The list stays empty only if the block draws nothing."""
        self.seed(seed := secrets.randbits(64))
        # OpenCV shows a draw only in the number that it gives next.
        seed_opencv(seed >> 33)
        expected = draw_from_opencv()
        seed_opencv(seed >> 33)
        generators, has_drawn = Generators(), list[bool]()
        signatures = generators.signatures()
        yield has_drawn
        # A held generator may be a subclass that keeps its state where no signature sees it.
        if self.held or generators.moved_since(signatures) or draw_from_opencv() != expected:
            has_drawn.append(True)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Put every generator back as it was, on leaving the block."""
        # OpenCV cannot be put back, so it goes on from a seed that it draws now.
        for_opencv = draw_from_opencv()
        try:
            with Generators(self.held).restored():
                yield
        finally:
            seed_opencv(for_opencv)

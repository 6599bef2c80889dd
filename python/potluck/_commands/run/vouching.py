"""What `--fingerprint` vouches for.

One text stands for a whole script, which may have several datasets. So each loader gets a text of
its own. Two jobs have the same text only for loaders that they build at one place, in one turn.
"""

import collections
import hashlib
import itertools
import linecache
import sys
import threading
import weakref
from collections.abc import Iterator

from potluck._fingerprint import fingerprint
from potluck._frameworks.callers import frames_from
from potluck._frameworks.ranks import own_rank
from potluck._loader.base import length_of

_turns = collections.defaultdict[bytes, Iterator[int]](itertools.count)
_first_turns: dict[tuple[bytes, bytes], tuple[int, weakref.ref[object] | None]] = {}
"""By place and fingerprint, the first turn that had a dataset, and that dataset if it is opaque."""


class Vouch:
    """Make this while the script builds the loader."""

    def __init__(self, text: str, dataset: object) -> None:
        # The lines count by their text, so that an edit elsewhere in the file moves no place.
        calls = [
            linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() or frame.f_lineno
            for frame in frames_from(sys._getframe(1))
        ]
        # Two threads at one place would take their turns in an order that differs between jobs.
        self._place = _digest(text, calls, threading.current_thread().name)
        self._turn, self._dataset = next(_turns[self._place]), dataset
        self._text: str | None = None

    def text_for(self, dataset: object) -> str | None:
        """The loader's `fingerprint=`, unless the script has given it another dataset."""
        if dataset is not self._dataset:
            return None
        if not self._text:
            # Each rank may have a part of the data to itself.
            rank, kind = own_rank()[1:], type(dataset).__name__
            self._text = _digest(
                self._place, self._first_turn(), rank, kind, length_of(dataset)
            ).hex()
        return self._text

    def _first_turn(self) -> int:
        """A loader that is built anew over an unchanged dataset returns to the same feed."""
        own = fingerprint(self._dataset)
        try:
            opaque = weakref.ref(self._dataset) if own.opaque else None
        except TypeError:
            return self._turn
        turn, earlier = _first_turns.setdefault((self._place, own.digest), (self._turn, opaque))
        # Two opaque datasets may differ although their fingerprints do not.
        return turn if earlier is None or earlier() is self._dataset else self._turn


def _digest(*plain: object) -> bytes:
    return hashlib.blake2b(ascii(plain).encode(), digest_size=16).digest()

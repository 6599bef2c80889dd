"""Exceptions on their way from a worker to a trainer."""

import contextlib
import os
import pickle
import traceback
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any

from potluck._samples.codec import ANY_OBJECT, Codec

_MAX_TEXT = 32 << 10


class UncountedRead(Exception):
    """The dataset has read settings that its fingerprint leaves out. They are the arguments."""


@dataclass(frozen=True)
class Failure:
    summary: str
    """One line: what was being done, and the exception."""
    report: str
    """The message for the trainer, with the worker's traceback."""
    lineage: list[tuple[str, str]]
    """The module and name of the exception's class, then of its bases."""
    pickled: bytes
    config_reads: tuple[str, ...] = ()
    """Those of an `UncountedRead`."""

    @classmethod
    def of(cls, error: BaseException, doing: str) -> "Failure":
        trace = "".join(traceback.format_exception(error))[-_MAX_TEXT:]
        line = traceback.format_exception_only(error)[-1].strip()[:500]
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        return cls(
            summary=f"{doing} raised {line!r}",
            report=f"{doing} failed in process {os.getpid()}:\n\n{trace}",
            lineage=[_name(base) for base in type(error).__mro__],
            pickled=pickled if len(pickled) <= _MAX_TEXT else b"",
            config_reads=error.args if isinstance(error, UncountedRead) else (),
        )

    def pack(self, codec: Codec = ANY_OBJECT) -> bytes:
        return pickle.dumps(astuple(self._for(codec)))

    @staticmethod
    def unpack(packed: bytes, codec: Codec = ANY_OBJECT) -> "Failure":
        return Failure(*codec.loads(packed))._for(codec)

    def _for(self, codec: Codec) -> "Failure":
        return self if codec.allows_objects else replace(self, pickled=b"")

    def exception(self) -> BaseException:
        """An exception of the original type, with its attributes, that shows the report."""
        original = None
        with contextlib.suppress(Exception):
            original = pickle.loads(self.pickled)
        known = {_name(cls): cls for cls in _descendants(Exception)}
        cls = next((known[name] for name in self.lineage if name in known), RuntimeError)
        # A StopIteration would end the training loop as if the pass were complete.
        if not issubclass(cls, StopIteration):
            with contextlib.suppress(Exception):
                # `__init__` is skipped, because its arguments differ from class to class.
                error: Any = cls.__new__(cls)
                vars(error).update(vars(original) if original else {})
                error.args = (_Verbatim(self.report),)
                if isinstance(original, OSError):
                    error.errno = original.errno
                if self.report in str(error):
                    return error  # type: ignore[no-any-return]
            if isinstance(original, cls):
                original.__cause__ = RuntimeError(self.report)
                return original
        return RuntimeError(self.report)


class _Verbatim(str):
    """KeyError shows the repr of its argument, which would put the report on one line."""

    def __repr__(self) -> str:
        return self


def _name(cls: type) -> tuple[str, str]:
    return str(cls.__module__).replace("__mp_main__", "__main__"), cls.__qualname__


def _descendants(cls: type[Exception]) -> Iterator[type[Exception]]:
    """All subclasses. Searching them also finds a class that cannot be imported by its name."""
    yield cls
    for child in cls.__subclasses__():
        yield from _descendants(child)

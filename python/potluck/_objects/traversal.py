"""The one traversal of object graphs. Each use of it is a subclass of `Visitor`.

An object consists of *parts*, each a label and a value, such as `(".size", 224)`. The labels from
the root down to a value spell its path, such as `dataset.transform.size`. The traversal keeps its
own stack, so deep nesting does not overflow Python's.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from potluck._objects.classes import unobserved
from potluck._support.interception import original_of

# A property that makes a new object at each step would otherwise be followed for ever.
_MAX_DEPTH = 1_000_000


@dataclass
class Opaque:
    """Says that the object which is being described cannot be compared between processes."""

    cause: str


@dataclass
class HeldFile:
    """Says that the object which is being described reads a file whenever it is used."""

    path: str
    is_mapped: bool
    holder: object = None


UNREADABLE = Opaque("whose state cannot be read")
SHARED = Opaque("whose state other processes can change")

Remark = Opaque | HeldFile
Parts = Iterator[tuple[str, Any] | Remark]


@dataclass(slots=True)
class Step:
    """An object that the traversal is inside of, with the parts that are still to come."""

    label: str
    value: Any
    parts: Parts


class Visitor:
    def __init__(self) -> None:
        self.path: list[Step] = []
        # Holding the objects keeps a temporary one's id from being given to another.
        self._seen: dict[int, object] = {}

    def enter(self, label: str, value: Any) -> Parts | None:
        """Called for each value. Returns the parts to go on with, or None to leave it at that."""
        raise NotImplementedError

    def leave(self, step: Step) -> None:
        """Called once all the parts that `enter` returned have been visited."""

    def note(self, remark: Remark) -> None:
        """Called for each remark among the parts of the last object in `path`."""

    def is_new(self, value: object) -> bool:
        """True the first time that it is asked about an object."""
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def labels(self) -> list[str]:
        return [step.label for step in self.path[1:]]

    def visit(self, *roots: object, label: str = "") -> None:
        path = self.path = [Step("", None, ((label, root) for root in roots))]
        with unobserved():
            while path:
                try:
                    part = next(path[-1].parts, None)
                except Exception:
                    part = UNREADABLE
                if part is None:
                    step = path.pop()
                    if path:
                        self.leave(step)
                elif not isinstance(part, tuple):
                    self.note(part)
                elif len(path) > _MAX_DEPTH:
                    self.note(Opaque("which is nested without end"))
                elif (parts := self.enter(part[0], value := original_of(part[1]))) is not None:
                    path.append(Step(part[0], value, parts))

"""The base of the two visitors that follow code as well as data: the search and the digest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from potluck._objects import data
from potluck._objects.traversal import HeldFile, Parts, Remark, Visitor
from potluck._random.generators import is_generator


@dataclass
class Trace:
    """What a traversal has reached."""

    values: list[Any] = field(default_factory=list)
    lookups: list[tuple[Any, Any]] = field(default_factory=list)
    """Each dict or object of which only one entry or attribute was read, with that key or name."""
    frozen_tables: set[int] = field(default_factory=set)
    """The ids of the tables whose rows cannot change in place."""
    partly_read: set[int] = field(default_factory=set)
    """The ids of the instances of which only some attributes count. Those are among the values."""
    files: list[HeldFile] = field(default_factory=list)
    strings: list[str] = field(default_factory=list)
    """The strings that are written in the user's code."""
    generators: list[Any] = field(default_factory=list)
    has_source_file: bool = False
    """Whether the code imports a module that is not imported yet, and so was read as a file."""
    has_dict_reader: bool = False
    """Whether the code reaches a known library whose compiled code reads the memory of dicts."""
    has_hidden_memory: bool = False
    """Whether some object has state that was passed over, in which it may keep what it reads."""


@dataclass(eq=False)
class Versioned:
    """A function or a dataset whose code `version` stands for, so that only its data counts."""

    version: object
    subject: object


class Tracer(Visitor):
    """The describers call the methods below where the visitors need different things."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.holds_environment = False
        """Whether the code has `os.environ` or `os.getenv` under another name."""
        self.imports: dict[tuple[str, str | None], object] = {}
        """One object for each import, so that a circular import is a cycle like any other."""

    def add_to_trace(self, value: object) -> None:
        self.trace.values.append(value)
        if is_generator(type(value)):
            self.trace.generators.append(value)

    def note(self, remark: Remark) -> None:
        if isinstance(remark, HeldFile):
            self.trace.files.append(HeldFile(remark.path, remark.is_mapped, self.path[-1].value))
        else:
            self.trace.has_hidden_memory = True

    def note_users_code(self, code: CodeType) -> None:
        """Called for each function of the user's, and for each module that is read as a file."""

    def items(self, container: Any) -> Parts:
        return data.items(container)

    def elements(self, value: Any) -> Parts:
        """The content of an array, a tensor or a buffer."""
        raise NotImplementedError

    def code_fact(self, label: str, find: Callable[[], object]) -> Parts:
        """A part that only says which code runs, such as a library's version."""
        raise NotImplementedError

    def uncounted(self, label: str, value: object) -> Parts:
        """A part that cannot change a sample, such as a cache, but may hold a generator."""
        raise NotImplementedError

    def derived(self, label: str, value: object, derive: Callable[[Any], object]) -> Parts:
        """A part of which only `derive(value)` can change a sample."""
        raise NotImplementedError

    def named(self, name: str, value: object) -> object:
        """What to visit for a value that the user's code finds under an attribute or variable."""
        return value

    def left_out(self, cls: type) -> set[str]:
        """Further attributes of a class's instances that are `uncounted`."""
        return set()

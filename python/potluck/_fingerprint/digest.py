"""The visitor that computes a fingerprint.

An object's digest is made from the digests of its parts, so it does not matter whether two equal
parts are one object.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from potluck._files import reaches_unknown_library
from potluck._fingerprint import config_kinds, configs, environment
from potluck._fingerprint.arrays import Arrays
from potluck._fingerprint.configs import ConfigReads, PartialConfig
from potluck._fingerprint.outline import Outline
from potluck._fingerprint.tables import Tables, is_table, read_table, row_reader
from potluck._native import PlainHasher, digest_bytes
from potluck._objects import bytecode, data, libraries, origins
from potluck._objects.classes import class_of, lineage, type_name, unobserved
from potluck._objects.describers import Describer
from potluck._objects.imports import Imported
from potluck._objects.trace import Trace, Tracer, Versioned
from potluck._objects.traversal import SHARED, Opaque, Parts, Remark, Step
from potluck._support.log import printable

# Past this many, or this deep, configs are taken for data and count in full.
_MAX_CONFIGS, _MAX_CONFIG_DEPTH = 256, 64
_NO_PARTS = digest_bytes(b"object")
_EXTENSION = re.compile(r"\.\w+$")


class Digest(Tracer):
    def __init__(
        self, trace: Trace, tables: Tables | None, config_reads: ConfigReads | None
    ) -> None:
        super().__init__(trace)
        self.opaque: str | None = None
        self._configs: list[PartialConfig] = []
        self._inner_configs: list[PartialConfig] = []
        self._known_configs: dict[tuple[int, str | None], PartialConfig] = {}
        """By id and holder. A class has one for all its holders."""
        self._no_configs: set[tuple[str, int]] = set()
        """Each holder and id of a class that have turned out to be no config."""
        self._tables, self._config_reads = tables, config_reads
        self._names = configs.Names(config_reads or frozenset())
        self._code: list[CodeType] = []
        self._versions: tuple[Versioned, ...] = ()
        """The functions with a version that this digest lies within."""
        local_names = _working_directory_names()
        self._local_extensions = set(map(_extension, local_names)) - {None}
        self._plain = PlainHasher(local_names, data.simplify, data.MAX_PLAIN_LENGTH)
        self.outline = Outline(self._plain.digest)
        self._describer, self._arrays = Describer(self), Arrays()
        self._entries: list[list[bytes]] = []
        """For each step of the path, the labels and digests of its parts so far."""
        self._depths: dict[int, int] = {}
        """The place in the path of each object that is in it, by id."""
        self._finished: dict[int, tuple[object, bytes]] = {}

    @property
    def partial_configs(self) -> list[PartialConfig]:
        return self._configs + self._inner_configs

    def with_settings(self, root: object, name: str) -> bytes:
        """The digest of `root`, and of the settings that the code in it turns out to read."""
        whole, entries = self._of(root, name), self._config_entries(name)
        settings: list[tuple[str, object]] = [
            *environment.variables(self._code, self.holds_environment, self._plain.short_strings),
            *environment.library_settings(),
        ]
        if self._plain.saw_local_path:
            settings.append(("os.getcwd()", os.getcwd()))
        if self._config_reads:
            # An entry that was looked for in vain must be absent in the other job too.
            settings.append(("the settings that it was seen to read", sorted(self._config_reads)))
        entries += [_entry(path, self._of(value, path)) for path, value in settings]
        digest = digest_bytes(whole + b"".join(sorted(entries)))
        self.outline.end_with(name, root, digest)
        return digest

    def reuses_draws(self) -> bool:
        """Whether the code passes `randomize=`, which can have MONAI use its last draw again."""
        constants = (constant for block in self._code for constant in block.co_consts)
        return any(type(names) is tuple and "randomize" in names for names in constants)

    def _of(self, root: object, label: str) -> bytes:
        self._entries = [found := list[bytes]()]
        self.visit(root, label=label)
        return found[0][-16:] if found else bytes(16)

    def _config_entries(self, root_name: str) -> list[bytes]:
        """An entry may lead to more code, which may name more entries."""
        entries: list[bytes] = []
        with unobserved():
            while parts := self._newly_named_entries() or self._newly_whole_configs():
                for config, path, value in parts:
                    # Under a version, a method has no digest.
                    if any(digest := self._of(value, path)):
                        label = f"{config.number} {path.removeprefix(root_name)}"
                        entries.append(_entry(label, digest))
        return entries

    def _newly_named_entries(self) -> list[tuple[PartialConfig, str, object]]:
        parts = []
        for config in self._configs:
            for path, name, value in config.new_entries():
                # One that OmegaConf makes anew for each lookup could not be watched.
                is_stable = value is config_kinds.entries(config.value)[name]
                parts.append((config, path, self.named(name, value) if is_stable else value))
        return parts

    def _newly_whole_configs(self) -> list[tuple[PartialConfig, str, object]]:
        has_dict_reader = bool(self._configs) and (
            self.trace.has_dict_reader or reaches_unknown_library(self.trace)
        )
        whole = [it for it in self._configs if it.must_count_whole(has_dict_reader)]
        # The configs within those count in full with them, and must not be watched either.
        outer = (it for it in whole if config_kinds.is_config_class(class_of(it.value)))
        inner = tuple(config.path + step for config in outer for step in ".[")
        whole += [it for it in self._configs if it.path.startswith(inner) and it not in whole]
        self._configs = [config for config in self._configs if config not in whole]
        return [(config, config.path, config.value) for config in whole]

    def enter(self, label: str, value: Any) -> Parts | None:
        if finished := self._finished.get(id(value)):
            self._note_dict_reader(value)
            self._add(label, value, finished[1])
        elif depth := self._depths.get(id(value)):
            self._add(label, value, digest_bytes(b"cycle %d" % (len(self.path) - depth)))
        elif digest := self._plain.digest(value):
            self.trace.values.append(value)
            self._add(label, value, digest, is_plain=True)
        else:
            self._note_dict_reader(value)
            self.add_to_trace(value.value if type(value) is PartialConfig else value)
            self._depths[id(value)] = len(self.path)
            self._entries.append([])
            return self._parts(value)
        return None

    def leave(self, step: Step) -> None:
        entries = self._entries.pop()
        if issubclass(type(step.value), set | frozenset):
            entries.sort()
        digest = digest_bytes(b"object" + b"".join(entries))
        del self._depths[id(step.value)]
        # This holds the object too, so that the id of a temporary one is not reused.
        self._finished[id(step.value)] = step.value, digest
        value = step.value.value if type(step.value) is PartialConfig else step.value
        self._add(step.label, value, digest)

    def note(self, remark: Remark) -> None:
        super().note(remark)
        # A version vouches for what cannot be read, but not for data that changes out of sight.
        counts = remark is SHARED or not self._versions
        if isinstance(remark, Opaque) and counts and self.opaque is None:
            value = self.path[-1].value
            kind = "module" if type(value) is Imported else type_name(class_of(value))
            path = printable("".join(self.labels()))
            self.opaque = f"{path} is a {printable(kind)}, {remark.cause}"

    def _note_dict_reader(self, value: object) -> None:
        if self._config_reads is not None:
            holders = (step.value for step in self.path)
            self.trace.has_dict_reader |= configs.may_read_dicts(value, holders)

    def _add(self, label: str, value: object, digest: bytes, is_plain: bool = False) -> None:
        if self._versions and (name := _name_of_code(value)) is not None:
            # A variable that holds one function or another is data, unlike a function's own name.
            word = name.rpartition(".")[2]
            if not label.endswith((f" {word}", f".{word}")):
                digest = digest_bytes(_entry(name, digest))
            elif digest == _NO_PARTS:
                return
        self._entries[-1].append(_entry(label, digest))
        if self.outline.has_room(len(self.path) - 1):
            self.outline.add([*self.labels(), label], value, digest, is_plain)

    def _parts(self, value: Any) -> Parts:
        if type(value) is PartialConfig:
            yield from self._config_parts(value)
        elif type(value) is Versioned:
            yield from self._versioned_parts(value)
        elif is_table(value):
            yield from self._table_parts(value)
        elif issubclass(type(value), type):
            yield from self._class_parts(value)
        else:
            yield from self._describer.parts(value)

    def _class_parts(self, cls: type) -> list[Any]:
        # A helper that several methods call is met first through one that is likely to run.
        parts: Any = self._describer.parts(cls)
        return sorted(parts, key=lambda part: part[0] in configs.RARELY_RUN)

    def _config_parts(self, config: PartialConfig) -> Parts:
        """Its entries are digested later, once it is known which of them the code names."""
        config.path = "".join(self.labels())
        self._configs.append(config)
        yield "number", config.number
        if issubclass(cls := class_of(config.value), type):
            for label, part in self._class_parts(config.value):
                if label == ".__bases__":
                    yield label, self._class_of_config(config.holder, part)
                elif not (label.startswith(".") and config_kinds.is_entry_of_class(label[1:])):
                    yield label, part
            return
        if config_kinds.is_plain_class(cls):
            self.trace.partly_read.add(id(config.value))
        yield from config_kinds.fixed_parts(config.value)
        yield ".__class__", self._class_of_config(config.holder, cls)

    def _class_of_config(self, holder: str, cls: type) -> object:
        return self._partial(holder, cls) if config_kinds.is_plain_class(cls) else cls

    def _versioned_parts(self, value: Versioned) -> Parts:
        """Its subject gets a digest of its own, since the same code may count elsewhere."""
        yield ".version", value.version
        if value not in self._versions:
            inner = Digest(self.trace, self._tables, self._config_reads)
            inner._versions = *self._versions, value
            yield "", inner.with_settings(value.subject, "".join(self.labels()))
            self.outline.texts |= inner.outline.texts
            self.opaque = self.opaque or inner.opaque
            self._inner_configs += inner.partial_configs

    def _table_parts(self, value: Any) -> Parts:
        reader_of = partial(row_reader, self._describer, self._arrays, len(value))
        read = partial(read_table, self._plain, reader_of)
        table = self._tables.read(value, read) if self._tables else read(value)
        if not table.can_change:
            self.trace.frozen_tables.add(id(value))
        self._plain.saw_local_path |= table.has_local_path
        yield "rows", table.digest
        for row, held in table.deferred:
            is_row = type(value) is not dict and row < len(value) and value[row] is held
            yield f"[{row}]" if is_row else "[...]", held

    def items(self, container: Any) -> Parts:
        """Native code reads a long container, but only an exact list, tuple or dict."""
        base = data.container_base(container)
        if base.__len__(container) <= data.MAX_PLAIN_LENGTH:
            yield from data.items(container)
        elif issubclass(base, dict):
            yield "", dict(iter(base.items(container)))
        elif base not in (set, frozenset):
            yield "", list(base.__iter__(container))
        elif set(map(type, container)) in ({str}, {int}):
            yield "{...}", sorted(container)
        else:
            yield from data.items(container)

    def elements(self, value: Any) -> Parts:
        return self._arrays.parts(value)

    def code_fact(self, label: str, find: Callable[[], object]) -> Parts:
        if not self._versions:
            yield label, find()

    def uncounted(self, label: str, value: object) -> Parts:
        yield from ()

    def derived(self, label: str, value: object, derive: Callable[[Any], object]) -> Parts:
        yield label, derive(value)

    def note_users_code(self, code: CodeType) -> None:
        self._code.append(code)
        self._names.add(code, is_likely_to_run=configs.RARELY_RUN.isdisjoint(self.labels()))
        # A pattern like f"{index}.npy" names files in the working directory without naming any one.
        texts = (text for text in bytecode.usage(code).strings if "/" not in text)
        self._plain.saw_local_path |= not self._local_extensions.isdisjoint(map(_extension, texts))

    def named(self, name: str, value: object) -> object:
        if self._config_reads is None:
            return value
        if known := self._known_configs.get((id(value), None)):
            return known
        kind = name, id(cls := class_of(value))
        if kind in self._no_configs or not config_kinds.is_config(name, value):
            # Only of a dict or a class does the answer depend on the value itself.
            if not issubclass(cls, (dict, type)):
                self._no_configs.add(kind)
            return value
        # What lies in a config that counts in full does so too.
        owner = class_of(self.path[-1].value if self.path else None)
        is_in_whole = origins.is_users_class(owner) and config_kinds.is_config_class(owner)
        return value if is_in_whole else self._partial(name, value)

    def _partial(self, holder: str, value: object) -> object:
        """What to visit for a config, which is the config itself if it counts in full."""
        known = self._known_configs
        config = PartialConfig(holder, value, self._names, number=len(known))
        has_room = len(known) < _MAX_CONFIGS and len(self.path) < _MAX_CONFIG_DEPTH
        is_digested = id(value) in self._depths or id(value) in self._finished
        if is_digested or not has_room or config.mark in (self._config_reads or ()):
            return value
        return known.setdefault(
            (id(value), None if issubclass(type(value), type) else holder), config
        )

    def left_out(self, cls: type) -> set[str]:
        if self._config_reads is None:
            return set()
        # An OmegaConf node reads the nodes above it through interpolations, which count by result.
        return {"_parent"} if "omegaconf.Node" in lineage(cls) else libraries.last_draws(cls)


def _entry(label: str, digest: bytes) -> bytes:
    return label.encode(errors="backslashreplace") + b"\0" + digest


def _name_of_code(value: Any) -> str | None:
    """The name of a function, a class or a module, by which it counts when its code does not."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return str(vars(value).get("__name__"))
    if kind is not FunctionType and not issubclass(kind, type):
        return None
    package = f"{value.__module__}." if origins.is_library(value.__module__) else ""
    return f"{package}{value.__qualname__}"


def _extension(name: str) -> str | None:
    match = _EXTENSION.search(name)
    return match[0] if match else None


def _working_directory_names() -> set[str]:
    """What the first component of a relative path to existing data can be."""
    try:
        os.getcwd()
    except OSError:
        return set()
    try:
        names = os.listdir()
    except OSError:
        names = []
    return {".", "..", *(name.encode(errors="replace").decode() for name in names)}

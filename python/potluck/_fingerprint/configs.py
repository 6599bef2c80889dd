"""Which entries of a config count. A *config* holds a program's settings by name, as an
`argparse.Namespace` does, and a sweep's jobs differ in entries that the dataset never reads.

An entry is left out for as long as the dataset has not been seen to read it. `config_watch.py`
sees every read. To spare it work, an entry counts from the start if the dataset's code names it.
"""

import abc
import dataclasses
import re
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, TypeAlias

from potluck._objects import bytecode, data, libraries, origins
from potluck._objects.classes import class_of, lineage, member_of

ConfigReads: TypeAlias = frozenset[str]
"""What a dataset has been seen to read, beyond what its code names. That is the name of an entry,
or a mark such as "args.*" for all of the config that is held under the name `args`."""

RARELY_RUN = frozenset(
    {".__init__", ".__post_init__", ".__new__", ".__setattr__", ".__delattr__", ".__repr__"}
    | {".__str__", ".__eq__", ".__lt__", ".__le__", ".__gt__", ".__ge__", ".__hash__"}
)
"""These methods name many settings, but seldom run while a sample is prepared."""
LOOKUPS = ("__contains__", "__getattr__", "__getitem__", "get")
DICT_READING_MODULES = ("pyarrow", "pydantic", "safetensors", "tokenizers.models")
"""Their compiled code takes dicts and reads the memory, which no watch can see."""

_MAX_ENTRIES = 1024
_WORD = re.compile(r"\w+")
_CONFIG_NAME = re.compile(
    r"(^|_)(args|cfg|conf|config|flags|hparams|hyp|opts?|options|settings)$", re.IGNORECASE
)
# An object with one of these methods is a dataset or a transform, and not a config.
_BEHAVIOUR = ("__call__", "__getitem__", "__iter__", "__potluck_fingerprint__")
_MORE_THAN_ENTRIES = ("__missing__", "__potluck_fingerprint__", "__slots__")
# The lookups of these packages' classes read no entry but the one that they are asked for.
_PLAIN_PACKAGES = {"argparse", "builtins", "collections", "munch", "omegaconf", "types", "typing"}
_PLAIN_PACKAGES |= {"wandb", "yacs"}
# OmegaConf and wandb give all entries to code that uses these, without a call that can be seen.
_BACK_DOORS = {"_content", "_items", "_parent", "__dict__", "select", "vars"}
# These ask for a dict's exact class, as pickle and YAML do in `dump`, or read its memory.
_DICT_READERS = {"FlannBasedMatcher", "OrderedDict", "__dict__", "dump", "dumps", "to_json"}


class Names:
    """The words in the user's code: those of its attributes, its variables and its strings."""

    def __init__(self, seen_read: ConfigReads) -> None:
        self.counted = set(seen_read)
        """Those that were seen read, and those in code that is likely to run."""
        self.anywhere: set[str] = set()
        self.likely_code: list[bytecode.Usage] = []

    def add(self, code: CodeType, is_likely_to_run: bool) -> None:
        usage = bytecode.usage(code)
        words = usage.loaded.union(usage.strings, *map(_WORD.findall, usage.strings))
        self.anywhere |= words
        if is_likely_to_run:
            self.counted |= words
            self.likely_code.append(usage)


@dataclasses.dataclass(eq=False)
class PartialConfig:
    """A config of which only the entries with certain names count."""

    holder: str
    """The attribute or variable under which the code finds it."""
    value: Any
    names: Names
    path: str = ""
    digested: set[str] = dataclasses.field(default_factory=set)

    @property
    def mark(self) -> str:
        return f"{self.holder}.*"

    def new_entries(self) -> Iterator[tuple[str, str, object]]:
        """The path, name and value of each entry that counts and has not been given before."""
        found = entries(self.value)
        for name in sorted(self.names.counted.intersection(found) - self.digested):
            self.digested.add(name)
            is_attribute = name.isidentifier() and class_of(self.value) is not dict
            yield (
                self.path + (f".{name}" if is_attribute else data.key_label(name)),
                name,
                found[name],
            )

    def must_count_whole(self, has_unknown_library: bool) -> bool:
        """Asked once all the code has been reached."""
        cls = class_of(self.value)
        may_be_data = issubclass(cls, dict) or dataclasses.is_dataclass(cls)
        is_data = may_be_data and not (self.digested or _CONFIG_NAME.search(self.holder))
        return is_data or _evades_watch(cls, self.holder, self.names, has_unknown_library)


def is_config(value: Any) -> bool:
    cls = class_of(value)
    if not is_config_class(cls) or not _can_be_watched(cls):
        return False
    if not issubclass(cls, dict):
        return True
    if dict.__len__(value) > _MAX_ENTRIES or any(hasattr(cls, it) for it in _MORE_THAN_ENTRIES):
        return False
    # A subclass such as EasyDict gives its entries as attributes too.
    agrees = all(dict.get(value, name, it) is it for name, it in data.attributes(value).items())
    return agrees and all(type(key) is str for key in dict.keys(value))


def is_config_class(cls: type) -> bool:
    names = lineage(cls)
    if issubclass(cls, dict) or "omegaconf.DictConfig" in names or "wandb.Config" in names:
        return True
    is_namespace = issubclass(cls, SimpleNamespace) or "argparse.Namespace" in names
    if not (is_namespace or member_of(cls, "__dataclass_fields__") is not None):
        return False
    return not any(member_of(cls, name) for name in _BEHAVIOUR)


def is_wrapper(cls: type) -> bool:
    return not libraries.CONFIG_WRAPPERS.isdisjoint(lineage(cls))


def entries(config: Any) -> Mapping[Any, object]:
    if is_wrapper(type(config)):
        return libraries.wrapped_entries(config)
    return data.attributes(config) | dict(dict.items(config) if isinstance(config, dict) else ())


def _can_be_watched(cls: type) -> bool:
    """The watch makes a subclass, which must run none of the user's code, and sees lookups by the
    name that they are given."""
    return type(cls) in (type, abc.ABCMeta) and all(
        base.__module__.partition(".")[0] in _PLAIN_PACKAGES
        or not (
            "__init_subclass__" in vars(base)
            or "__getattribute__" in vars(base)
            or (origins.is_library(base.__module__) and vars(base).keys() & LOOKUPS)
        )
        for base in cls.__mro__
    )


def _evades_watch(cls: type, holder: str, names: Names, has_unknown_library: bool) -> bool:
    """Whether the code may read such a config past the watch's subclass, or notice that class."""
    if is_wrapper(cls) and names.counted & _BACK_DOORS:
        return True
    # Code that only looks entries up, as in `self.config["size"]`, is always seen.
    is_handed_on = any(holder in usage.used_whole for usage in names.likely_code)
    if is_handed_on and has_unknown_library and issubclass(cls, dict):
        return True  # Compiled code can read a dict's memory.
    for usage in names.likely_code if is_handed_on or origins.is_users_class(cls) else ():
        words = usage.loaded.union(usage.strings)
        # `type(config) is dict` asks for the exact class.
        asks_for_class = {"type", cls.__name__} <= words
        may_read_memory = issubclass(cls, dict) and _DICT_READERS & (words | usage.names)
        if asks_for_class or (is_handed_on and may_read_memory):
            return True
        # `dict.items(config)` goes around the subclass's methods, as `super().items()` does.
        methods = (it.steps[0][1] for it in usage.reads if it.name == "dict" and it.steps)
        if issubclass(cls, dict) and set(methods) - {"fromkeys"}:
            return True
    return issubclass(cls, dict) and any(
        type(method) is FunctionType
        and (name in LOOKUPS or name in names.counted)
        and f".{name}" not in RARELY_RUN
        and "super" in method.__code__.co_names
        for base in filter(origins.is_users_class, cls.__mro__)
        for name, member in vars(base).items()
        for method in [member.fget if type(member) is property else member]
    )

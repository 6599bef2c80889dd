"""Which entries of a config count. A sweep's jobs differ in entries that the dataset never reads.

An entry is left out for as long as the dataset has not been seen to read it. `config_watch.py`
sees every read. To spare it work, an entry counts from the start if the dataset's code names it.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, TypeAlias

from potluck._fingerprint import config_kinds
from potluck._fingerprint.config_kinds import LOOKUPS
from potluck._objects import bytecode, data, imports, origins
from potluck._objects.classes import class_of, lineage

ConfigReads: TypeAlias = frozenset[str]
"""What a dataset has been seen to read, beyond what its code names. That is the name of an entry,
or a mark such as "args.*" for all of the config that is held under the name `args`."""

RARELY_RUN = frozenset(
    {".__init__", ".__post_init__", ".__new__", ".__setattr__", ".__delattr__", ".__repr__"}
    | {".__str__", ".__eq__", ".__lt__", ".__le__", ".__gt__", ".__ge__", ".__hash__"}
)
"""These methods name many settings, but seldom run while a sample is prepared."""

_WORD = re.compile(r"\w+")
# These find an attribute without asking its owner, or make an instance that nothing watches.
_RAW_ACCESS = {"__getattribute__", "__new__", "get_referents", "getattr_static"}
_RAW_ACCESS |= {"getmembers_static"}
# OmegaConf and wandb give all entries to code that uses these, without a call that can be seen.
_BACK_DOORS = {"_content", "_items", "_parent", "__dict__", "select", "vars"}
# These ask for a dict's exact class, as pickle and YAML do in `dump`, or read its memory.
_DICT_READERS = {"FlannBasedMatcher", "OrderedDict", "__dict__", "dump", "dumps", "to_json"}
# These make Arrow data of it.
_DICT_READERS |= {"add_column", "add_item", "append_column", "from_dict", "from_list"}
_DICT_READERS |= {"from_pydict", "from_pylist", "set_column", "to_feather", "to_parquet"}
# The compiled code of these modules takes dicts and reads the memory, which no watch can see.
_DICT_READING_MODULES = ("pyarrow", "pydantic", "safetensors", "tokenizers.models")
# These only keep their data in PyArrow. A dict gets there through one of the `_DICT_READERS`.
_ARROW_STORES = frozenset({"datasets.DatasetInfo", "datasets.Table", "pandas.ArrowStringArray"})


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
        self.anywhere |= words | usage.names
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
    number: int = 0
    """Its place among the configs. A path may fit several, and a config may have several paths."""
    digested: set[str] = dataclasses.field(default_factory=set)

    @property
    def mark(self) -> str:
        return f"{self.holder}.*"

    def new_entries(self) -> Iterator[tuple[str, str, object]]:
        """The path, name and value of each entry that counts and has not been given before."""
        found = config_kinds.entries(self.value)
        for name in sorted(self.names.counted.intersection(found) - self.digested):
            self.digested.add(name)
            is_attribute = name.isidentifier() and class_of(self.value) is not dict
            yield (
                self.path + (f".{name}" if is_attribute else data.key_label(name)),
                name,
                found[name],
            )

    def must_count_whole(self, has_dict_reader: bool) -> bool:
        """Asked once all the code has been reached."""
        is_class = issubclass(type(self.value), type)
        cls = self.value if is_class else class_of(self.value)
        is_plain = config_kinds.is_plain_class(cls)
        may_be_data = issubclass(cls, dict) or dataclasses.is_dataclass(cls) or is_plain
        is_named = self.digested or (is_plain and not self.names.counted.isdisjoint(dir(cls)))
        is_config = is_class or is_named or config_kinds.is_meant_as_config(self.holder, cls)
        if may_be_data and not is_config:
            return True
        return _evades_watch(self, has_dict_reader)


def may_read_dicts(value: object, holders: Iterable[object]) -> bool:
    """Whether the value gives the code a way to compiled code that reads a dict's memory."""
    return imports.module_of(value).startswith(_DICT_READING_MODULES) and all(
        _ARROW_STORES.isdisjoint(lineage(class_of(holder))) for holder in holders
    )


def _evades_watch(config: PartialConfig, has_dict_reader: bool) -> bool:
    """Whether the code may read the config past the watch's subclass, or notice that class."""
    cls, names = class_of(config.value), config.names
    if config_kinds.is_wrapper(cls) and names.counted & _BACK_DOORS:
        return True
    # Code that only looks entries up, as in `self.config["size"]`, is always seen.
    is_handed_on = any(config.holder in usage.used_whole for usage in names.likely_code)
    code = names.likely_code if is_handed_on or origins.is_users_class(cls) else []
    for usage in code:
        # `type(config) is dict` asks for the exact class.
        names_class = cls is not type and cls.__name__ in usage.loaded.union(usage.strings)
        if config.holder in usage.asked_for_class or (usage.asked_for_class and names_class):
            return True
    if issubclass(cls, dict):
        may_read_memory = has_dict_reader or any(
            _DICT_READERS & it.names.union(it.strings) for it in code
        )
        return (is_handed_on and may_read_memory) or _goes_around_methods(cls, code, names)
    # `super()` finds the members of a base class unseen, so their names must be written.
    hands_on_super = any(usage.hands_on_super for usage in names.likely_code)
    return hands_on_super or not names.counted.isdisjoint(_RAW_ACCESS)


def _goes_around_methods(cls: type, code: list[bytecode.Usage], names: Names) -> bool:
    """`dict.items(config)` does not call the subclass's method, and nor does `super().items()`."""
    reads = (read for usage in code for read in usage.reads)
    if {it.steps[0][1] for it in reads if it.name == "dict" and it.steps} - {"fromkeys"}:
        return True
    return any(
        type(method) is FunctionType
        and (name in LOOKUPS or name in names.counted)
        and f".{name}" not in RARELY_RUN
        and "super" in method.__code__.co_names
        for base in filter(origins.is_users_class, cls.__mro__)
        for name, member in vars(base).items()
        for method in [member.fget if type(member) is property else member]
    )

"""Objects that hold a program's settings by name, such as an `argparse.Namespace`."""

import dataclasses
import functools
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

from potluck._fingerprint import origins
from potluck._fingerprint.parts import Context, HeldConfig, Parts, key_label, lineage

# These classes keep their entries beside state that says nothing about them.
WRAPPERS = frozenset({"omegaconf.DictConfig", "omegaconf.ListConfig", "wandb.Config"})
_MAX_ENTRIES = 1024
_CONFIG_NAME = re.compile(
    r"(^|_)(args|cfg|conf|config|flags|hparams|hyp|opts?|options|settings)$", re.IGNORECASE
)
# An object with one of these methods is a dataset or a transform, and not a config.
_BEHAVIOUR = ("__call__", "__getitem__", "__iter__", "__potluck_fingerprint__")
_MORE_THAN_ENTRIES = ("__missing__", "__potluck_fingerprint__", "__slots__")
# The classes of these packages call or index what they hold, or look up an entry by its exact name.
_TRANSPARENT = frozenset(
    {"abc", "albumentations", "argparse", "monai", "munch", "omegaconf", "torch", "torchvision"}
    | {"typing", "wandb", "yacs"}
)
_LOOKUPS = ("__bool__", "__contains__", "__getattr__", "__getattribute__", "__getitem__", "get")
_CONTAINERS = (object, dict, list, tuple, OrderedDict, SimpleNamespace)


def is_config(value: Any) -> bool:
    cls = type(value)
    if not issubclass(cls, dict):
        return is_config_class(cls)
    if dict.__len__(value) > _MAX_ENTRIES or any(hasattr(cls, it) for it in _MORE_THAN_ENTRIES):
        return False
    # A subclass such as EasyDict gives its entries as attributes too.
    attributes = vars(value).items() if cls.__dictoffset__ else ()
    agrees = all(dict.get(value, name, item) is item for name, item in attributes)
    return agrees and all(type(key) is str for key in dict.keys(value))


def is_only_config(held: HeldConfig) -> bool:
    """Whether its type or name leaves no doubt. A dict or a dataclass may just as well be data."""
    may_be_data = issubclass(type(held.value), dict) or dataclasses.is_dataclass(type(held.value))
    return not may_be_data or bool(_CONFIG_NAME.search(held.holder))


def is_transparent(cls: type) -> bool:
    """Whether no library code in the class reads a config that its instances lead to."""
    return all(
        base in _CONTAINERS
        or (is_config_class(cls) and vars(base).keys().isdisjoint(_LOOKUPS))
        or base.__module__ == "collections.abc"
        or base.__module__.partition(".")[0] in _TRANSPARENT
        or origins.is_users_class(base)
        for base in cls.__mro__
    )


def is_config_class(cls: type) -> bool:
    names = lineage(cls)
    if issubclass(cls, dict) or "omegaconf.DictConfig" in names or "wandb.Config" in names:
        return True
    is_namespace = issubclass(cls, SimpleNamespace) or "argparse.Namespace" in names
    if not (is_namespace or any("__dataclass_fields__" in vars(base) for base in cls.__mro__)):
        return False
    return not any(name in vars(base) for base in cls.__mro__ for name in _BEHAVIOUR)


def held(holder: str, value: object) -> object:
    """Marks `value` if it is a config, so that only the entries that are read will count."""
    return HeldConfig(holder, value) if is_config(value) else value


def may_hold(owner: type, name: str) -> bool:
    """Whether a config in this attribute of a user's object may count by what is read of it."""
    return not is_config_class(owner) and name not in _names_in_library_bases(owner.__mro__)


@functools.lru_cache(maxsize=256)
def _names_in_library_bases(bases: tuple[type, ...]) -> frozenset[str]:
    """The attributes that inherited methods, which the walk does not read, may use."""
    members = [
        member.fget if isinstance(member, property) else member
        for base in bases
        if origins.is_library(base.__module__)
        for member in vars(base).values()
    ]
    functions = [member for member in members if type(member) is FunctionType]
    return frozenset(name for function in functions for name in function.__code__.co_names)


def entries(config: Any) -> Mapping[Any, object]:
    cls = type(config)
    names = lineage(cls)
    if "wandb.Config" in names:
        return {key: value for key, value in vars(config)["_items"].items() if key != "_wandb"}
    if WRAPPERS.intersection(names):
        return _Resolved(config)
    state = dict(getattr(config, "__dict__", {})) if cls.__dictoffset__ else {}
    if issubclass(cls, dict):
        return state | dict(dict.items(config))
    fields = dataclasses.fields(config) if dataclasses.is_dataclass(cls) else ()
    return {it.name: getattr(config, it.name, None) for it in fields} | state


def entry_label(config: object, key: object) -> str:
    is_attribute = type(key) is str and key.isidentifier() and type(config) is not dict
    return f".{key}" if is_attribute else key_label(key)


def wrapper_parts(context: Context, config: Any) -> Parts:
    for key, value in entries(config).items():
        yield ".keys()", key
        yield entry_label(config, key), value
    yield ".__class__", type(config)
    if not context.is_audited:
        yield "._parent", vars(config).get("_parent")


class _Resolved(Mapping[Any, object]):
    """The entries of an OmegaConf node. An interpolation is resolved when its entry is read."""

    def __init__(self, node: Any) -> None:
        self._node = node
        content = vars(node)["_content"]
        self._keys = list(range(len(content)) if type(content) is list else node.keys())

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __getitem__(self, key: Any) -> object:
        try:
            return self._node[key]
        except Exception as error:
            # The value is missing or cannot be resolved, so the dataset cannot read it either.
            return "unresolved", type(error).__name__

"""Which objects are configs, and what their entries are.

A *config* holds a program's settings by name, as an `argparse.Namespace` does. Taking something for
a config is a guess that costs only speed. But it must be an object whose reads the watch can see.
"""

import abc
import inspect
import re
from collections.abc import Iterator, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

from potluck._objects import data, libraries, origins
from potluck._objects.classes import class_of, has_hidden_state, lineage, member_of, slots

LOOKUPS = ("__contains__", "__getattr__", "__getitem__", "get")
ACCOUNTED_READERS = {
    "ml_collections": {"__contains__", "__getitem__", "__len__", "_ordered_fields", "keys"}
    | {"_generate_did_you_mean_message"},
    "lightning": {"hparams"},
    "pytorch_lightning": {"hparams"},
}
"""These methods, by package, read a config's private state. They show only the entry that they are
asked for, and what `fixed_parts` gives."""

# A class cannot be called, and its instance cannot be printed, without the watch seeing that.
_SEEN_IN_USE = {"__dataclass_fields__", "__init__", "__post_init__", "__repr__", "__str__"}
_CONFIG_DICT_STORES = {"_fields", "_configdict"}
_MAX_ENTRIES = 1024
_CONFIG_NAME = re.compile(
    r"(^|_)(args|cfg|conf|config|configuration|flags|hparams|hyp|hyperparameters|opts?|options"
    r"|settings)\d*$",
    re.IGNORECASE,
)
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
# An object with one of these methods is a dataset or a transform, unless it is called a config.
_BEHAVIOUR = ("__call__", "__getitem__", "__iter__")
_MORE_THAN_ENTRIES = ("__missing__", "__slots__")
# The lookups of these packages' classes read no entry but the one that they are asked for.
_PLAIN_PACKAGES = {"argparse", "builtins", "collections", "munch", "omegaconf", "types", "typing"}
_PLAIN_PACKAGES |= {"lightning", "lightning_fabric", "ml_collections", "wandb", "yacs"}
# These bases add no state to a class of the user's but attributes.
_PLAIN_BASES = {"abc.ABC", "argparse.Namespace", "argparse._AttributeHolder", "builtins.object"}
_PLAIN_BASES |= {"types.SimpleNamespace", "typing.Generic"}
_PLAIN_BASES |= {
    f"{package}.{name}"
    for package in ("lightning", "pytorch_lightning")
    for name in ("DataHooks", "HyperparametersMixin", "LightningDataModule")
}


def is_config(holder: str, value: Any) -> bool:
    """`holder` is the attribute or variable under which the code finds the value."""
    cls = class_of(value)
    if issubclass(cls, type):
        return is_plain_class(value) and _is_class_of_settings(holder, value)
    if not is_config_class(cls):
        return is_plain_class(cls) and (is_meant_as_config(holder, cls) or _has_no_methods(cls))
    if not _can_be_watched(cls):
        return False
    if not issubclass(cls, dict):
        return True
    if dict.__len__(value) > _MAX_ENTRIES or any(hasattr(cls, it) for it in _MORE_THAN_ENTRIES):
        return False
    # A subclass such as EasyDict gives its entries as attributes too.
    agrees = all(dict.get(value, name, it) is it for name, it in data.attributes(value).items())
    return agrees and all(type(key) is str for key in dict.keys(value))


def is_config_class(cls: type) -> bool:
    """Whether the class is one that is made for holding settings."""
    names = lineage(cls)
    if issubclass(cls, dict) or "omegaconf.DictConfig" in names or "wandb.Config" in names:
        return True
    is_namespace = issubclass(cls, SimpleNamespace) or "argparse.Namespace" in names
    if is_namespace or member_of(cls, "__dataclass_fields__") is not None:
        return not _has_behaviour(cls)
    return _is_config_dict(cls)


def is_plain_class(cls: type) -> bool:
    """Whether it is the user's, and its instances are nothing but attributes. The members of such
    a class are entries too."""
    return (
        origins.is_users_class(cls)
        and all(
            origins.is_users_class(base) or name in _PLAIN_BASES
            for base, name in zip(cls.__mro__, lineage(cls), strict=True)
        )
        and _is_python_class(cls)
        and _can_be_watched(cls)
    )


def is_meant_as_config(holder: str, cls: type) -> bool:
    """Whether a name says that it holds settings. A data module and any other owner of a method
    are treated alike, since they hold much that a sample does not need."""
    if any(_CONFIG_NAME.search(_WORD_START.sub("_", name)) for name in (holder, cls.__name__)):
        return True
    return (holder in ("self", "cls") or _has_hparams(cls)) and not _has_behaviour(cls)


def is_wrapper(cls: type) -> bool:
    return not libraries.CONFIG_WRAPPERS.isdisjoint(lineage(cls))


def entries(config: Any) -> Mapping[Any, object]:
    cls = class_of(config)
    if issubclass(cls, type):
        return {name: it for name, it in vars(config).items() if is_entry_of_class(str(name))}
    if is_wrapper(cls):
        return libraries.wrapped_entries(config)
    found = data.attributes(config)
    if _is_config_dict(cls):
        return dict(found.get("_fields", {}))
    if _has_hparams(cls) and "_hparams" in found:
        found["hparams"] = found["_hparams"]
    return found | dict(dict.items(config) if issubclass(cls, dict) else ())


def is_entry_of_class(name: str) -> bool:
    """Python calls most special methods unseen, so those always count."""
    return name in _SEEN_IN_USE or not name.startswith("__")


def fixed_parts(config: Any) -> Iterator[tuple[str, object]]:
    """What code can find out about a config without being seen to read an entry."""
    cls = class_of(config)
    if member_of(cls, "__len__"):
        yield "is empty", not entries(config)
    if _is_config_dict(cls):
        # The error for a missing key suggests a similar one.
        yield "keys", list(entries(config))
        for name, value in data.attributes(config).items():
            if name not in _CONFIG_DICT_STORES:
                yield f".{name}", value


def shows_all(cls: type) -> set[str]:
    """The attributes through which code may read any entry of an instance unseen."""
    members = {name: it for base in reversed(cls.__mro__) for name, it in vars(base).items()}
    methods = {name for name, it in members.items() if hasattr(type(it), "__get__")}
    methods -= {slot.__name__ for slot in slots(cls)}
    # A method of the user's gets the config as `self`, so what it reads is seen in turn.
    methods = {name for name in methods if not _is_users(members[name])}
    if _has_hparams(cls):
        methods.discard("hparams")
    return methods | _CONFIG_DICT_STORES if _is_config_dict(cls) else methods


def _is_users(member: Any) -> bool:
    function = member.fget if type(member) is property else inspect.unwrap(member)
    return type(function) is FunctionType and origins.is_users_function(function)


def _is_class_of_settings(holder: str, cls: type) -> bool:
    """Other classes are there to be called, which shows all their members."""
    has_constructor = any(vars(base).keys() & {"__init__", "__new__"} for base in cls.__mro__[:-1])
    is_record = bool(_ordinary_members(cls)) and not has_constructor and _has_no_methods(cls)
    return is_record or is_meant_as_config(holder, cls)


def _has_no_methods(cls: type) -> bool:
    return FunctionType not in map(type, _ordinary_members(cls)) and not _has_behaviour(cls)


def _ordinary_members(cls: type) -> list[object]:
    members = (member for base in cls.__mro__ for member in vars(base).items())
    return [value for name, value in members if not str(name).startswith("__")]


def _has_behaviour(cls: type) -> bool:
    return any(member_of(cls, name) for name in _BEHAVIOUR)


def _is_config_dict(cls: type) -> bool:
    return "ml_collections.ConfigDict" in lineage(cls)


def _has_hparams(cls: type) -> bool:
    return any(name.endswith("lightning.HyperparametersMixin") for name in lineage(cls))


def _is_python_class(cls: type) -> bool:
    """A compiled class of the user's may keep state beside its attributes."""
    return issubclass(cls, SimpleNamespace) or not has_hidden_state(cls)


def _can_be_watched(cls: type) -> bool:
    """The watch makes a subclass, which must run none of the user's code, and sees lookups by the
    name that they are given."""
    if class_of(cls) not in (type, abc.ABCMeta) or member_of(cls, "__potluck_fingerprint__"):
        return False
    return all(
        base.__module__.partition(".")[0] in _PLAIN_PACKAGES
        or not (
            "__init_subclass__" in vars(base)
            or "__getattribute__" in vars(base)
            or (origins.is_library(base.__module__) and vars(base).keys() & LOOKUPS)
        )
        for base in cls.__mro__
    )

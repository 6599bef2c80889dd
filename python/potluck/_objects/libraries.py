"""What is known about particular libraries: their handles, and their state that does not count.

Classes are matched by package and name, as `lineage` gives them, so no library is imported and
modules may move.
"""

import contextlib
import inspect
import json
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from potluck._objects import data, origins, webdataset
from potluck._objects.classes import lineage
from potluck._objects.operations import operations
from potluck._objects.traversal import SHARED, UNREADABLE, HeldFile, Opaque, Parts

CONFIG_WRAPPERS = frozenset({"omegaconf.DictConfig", "omegaconf.ListConfig", "wandb.Config"})
"""These keep a config's entries beside state that says nothing about them."""


def _nothing(_: object) -> Parts:
    yield from ()


def _shared(_: object) -> Parts:
    yield SHARED


def _unreadable(_: object) -> Parts:
    yield UNREADABLE


def _descriptor(descriptor: int) -> Parts:
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_nlink:
        yield HeldFile(path, is_mapped=False)
        yield ".name", path
    else:
        yield Opaque("which is not a file with a path")


def _file(file: Any) -> Parts:
    if file.closed:
        yield ".name", file.name if isinstance(file.name, str | bytes | os.PathLike) else None
    elif file.readable():  # A file that is only written to is a log, and feeds no sample.
        yield from _descriptor(file.fileno())


def _text_file(file: Any) -> Parts:
    yield ".encoding", (file.encoding, file.errors)
    yield "", file.buffer


def _buffered_file(file: Any) -> Parts:
    yield "", file.raw


def _memory_file(file: Any) -> Parts:
    yield ".getvalue()", None if file.closed else file.getvalue()


def _attributes(*names: str) -> Callable[[Any], Parts]:
    def parts(value: Any) -> Parts:
        for name in names:
            yield f".{name}", getattr(value, name)

    return parts


def _weak_reference(reference: Any) -> Parts:
    yield "()", reference()


def _context_variable(variable: Any) -> Parts:
    yield ".name", variable.name
    with contextlib.suppress(LookupError):  # It has neither a value nor a default.
        yield ".get()", variable.get()


def _regex_pattern(pattern: Any) -> Parts:
    # Its pickle lists the members of each character set in an order that differs by process.
    yield from _attributes("pattern", "flags", "named_lists")(pattern)
    yield ".__module__", origins.release("regex")


def _mapping(mapping: Any) -> Parts:
    yield "", dict(mapping)


def _hdf5(node: Any) -> Parts:
    if not node:  # The file is closed.
        return
    yield ".name", node.name
    if node.file.driver == "sec2":
        yield from _descriptor(node.file.id.get_vfd_handle())
    else:
        yield Opaque("which is not a file with a path")


def _lmdb(environment: Any) -> Parts:
    path = os.path.realpath(environment.path())
    yield HeldFile(os.path.join(path, "data.mdb") if os.path.isdir(path) else path, is_mapped=True)
    yield ".path()", path


def _image(image: Any) -> Parts:
    if getattr(image, "tile", None) and getattr(image, "fp", None):
        # The image is not decoded yet, and decoding would change it.
        yield ".fp", (image.fp, image.tell())
    else:
        # Code can read the orientation or the colour profile there.
        yield ".info", image.info
        yield from data.image_parts(image)


def _frame(frame: Any) -> Parts:
    # It is read by column, because pandas regroups its blocks as it pleases.
    yield ".axes", (frame.columns, frame.index, frame.attrs)
    for position, (_, column) in enumerate(frame.items()):
        yield f".iloc[:, {position}]", column.array


def _arrow_table(table: Any) -> Parts:
    # The metadata repeats the library's own fingerprint, which covers unrelated variables.
    yield ".table", table.table.replace_schema_metadata()
    yield _first_row(table.table)


def _mapped_arrow_table(table: Any) -> Parts:
    yield HeldFile(os.fspath(table.path), is_mapped=True)
    yield ".path", (table.path, table.replays)
    yield _first_row(table.table)


def _arrow_column(column: Any) -> Parts:
    data = column.__arrow_array__()
    yield ".array", (str(column.dtype), data)
    yield _first_row(data)


def _first_row(data: Any) -> tuple[str, object]:
    """Arrow's strings are hashed as raw bytes. One row shows whether they are relative paths."""
    return "[0]", data.slice(0, 1).to_pylist()


def _fast_tokenizer_state(tokenizer: Any) -> str:
    # transformers sets these two from the arguments of every call.
    return json.dumps(json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None})


def without_addresses(value: Any) -> object:
    """MONAI's record of an applied transform holds the transform's address, as `id`."""
    if type(value) is list:
        return [without_addresses(item) for item in value]
    if type(value) is dict:
        is_record = "class" in value
        kept = (key for key in value if not (is_record and key == "id"))
        return {key: without_addresses(value[key]) for key in kept}
    return value


# Objects of these classes are described by a function, in place of their attributes.
_DESCRIBED: dict[str, Callable[[Any], Parts]] = {
    "_thread.lock": _nothing,
    "_thread.RLock": _nothing,
    "threading.Condition": _nothing,
    "threading.Semaphore": _nothing,
    "multiprocessing.Lock": _nothing,
    "multiprocessing.RLock": _nothing,
    "multiprocessing.Semaphore": _nothing,
    "multiprocessing.BoundedSemaphore": _nothing,
    "multiprocessing.AcquirerProxy": _nothing,
    "filelock.BaseFileLock": _nothing,
    "logging.Filterer": _nothing,
    "logging.LoggerAdapter": _nothing,
    "loguru.Logger": _nothing,
    "multiprocessing.SynchronizedBase": _shared,
    "multiprocessing.BaseProxy": _shared,
    "multiprocessing.Queue": _shared,
    "multiprocessing.SimpleQueue": _shared,
    "multiprocessing.Event": _shared,
    "multiprocessing.SharedMemory": _shared,
    "multiprocessing.ShareableList": _shared,
    "multiprocessing._ConnectionBase": _unreadable,
    "multiprocessing.BaseProcess": _unreadable,
    "subprocess.Popen": _unreadable,
    "threading.Thread": _unreadable,
    "_socket.socket": _unreadable,
    "_io.FileIO": _file,
    "_io.TextIOWrapper": _text_file,
    "_io.BufferedReader": _buffered_file,
    "_io.BufferedWriter": _buffered_file,
    "_io.BufferedRandom": _buffered_file,
    "_io.BytesIO": _memory_file,
    "_io.StringIO": _memory_file,
    "_thread._local": _attributes("__dict__"),
    "_regex.Pattern": _regex_pattern,
    "_struct.Struct": _attributes("format"),
    "builtins.method-wrapper": _attributes("__name__", "__self__"),
    "builtins.staticmethod": _attributes("__func__"),
    "builtins.classmethod": _attributes("__func__"),
    "builtins.property": _attributes("fget", "fset", "fdel"),
    "builtins.member_descriptor": _attributes("__name__"),
    "builtins.getset_descriptor": _attributes("__name__"),
    "builtins.mappingproxy": _mapping,
    "_contextvars.ContextVar": _context_variable,
    "functools.partial": _attributes("func", "args", "keywords"),
    "weakref.ReferenceType": _weak_reference,
    "weakref.WeakKeyDictionary": _mapping,
    "weakref.WeakValueDictionary": _mapping,
    "h5py.HLObject": _hdf5,
    "builtins.Environment": _lmdb,
    "lmdb.Environment": _lmdb,
    "datasets.InMemoryTable": _arrow_table,
    "datasets.MemoryMappedTable": _mapped_arrow_table,
    "pandas.ArrowExtensionArray": _arrow_column,
    "tarfile.TarFile": _attributes("fileobj"),
    "PIL.Image": _image,
    "pandas.DataFrame": _frame,
    "pyarrow.MemoryMappedFile": lambda file: _descriptor(file.fileno()),
    "webdataset.FilterFunction": webdataset.filter_parts,
    "webdataset.detshuffle": webdataset.detshuffle_parts,
}

# These attributes hold seeds, caches, and notes about the last call.
UNCOUNTED: dict[str, set[str]] = {
    "albumentations.BasicTransform": {"params", "seed"},
    "albumentations.BaseCompose": {"seed", "_base_seed", "_last_torch_seed"},
    "albumentations.DataProcessor": {"is_sequence_input", "label_manager"},
    "datasets.Dataset": {"_fingerprint"},
    "datasets.IterableDataset": {"_state_dict", "_IterableDataset__hffs_cache"},
    "datasets._BaseExamplesIterable": {"_state_dict"},
    "gymnasium.Env": {"_np_random", "_np_random_seed"},
    "gymnasium.Space": {"_np_random"},
    "gymnasium.Wrapper": {"_cached_spec"},
    "monai.ImageReader": {"filenames"},
    "monai.Randomizable": {"R"},
    "monai.TraceableTransform": {"_tracing"},
    "pandas.ExtensionArray": {"_cache"},
    "pandas.ExtensionDtype": {"_cache"},
    "random.Random": {"gauss_next"},
    "transformers.PreTrainedTokenizerBase": {"cache", "deprecation_warnings"},
    "webdataset.WebDataset": {"seed"},
}

# These attributes count by what a function makes of them.
_DERIVED: dict[str, dict[str, Callable[[Any], object]]] = {
    "albumentations.BasicTransform": {"_key2func": lambda methods: sorted(methods.items())},
    # This tensor is in shared memory only so that `set_epoch` reaches persistent workers.
    "datasets.IterableDataset": {"_epoch": int},
    "monai.MetaObj": {"_applied_operations": without_addresses},
    "transformers.PreTrainedTokenizerBase": {"_tokenizer": _fast_tokenizer_state},
}


def counts_by_type(names: list[str]) -> bool:
    """Whether the class with this lineage is a lock, a logger or the like."""
    return describer(names) is _nothing


def has_outside_state(names: list[str]) -> bool:
    """Whether what counts of the class with this lineage is not simply its attributes."""
    return describer(names) is not None or "wandb.Config" in names or "omegaconf.Node" in names


def describer(names: list[str]) -> Callable[[Any], Parts] | None:
    return next((_DESCRIBED[name] for name in names if name in _DESCRIBED), None)


def uncounted(cls: type) -> set[str]:
    return {key for name in lineage(cls) for key in UNCOUNTED.get(name, ())}


def derived(cls: type) -> dict[str, Callable[[Any], object]]:
    return {key: it for name in lineage(cls) for key, it in _DERIVED.get(name, {}).items()}


def wrapped_entries(config: Any) -> Mapping[Any, object]:
    """The entries of one of the `CONFIG_WRAPPERS`."""
    if "wandb.Config" in lineage(type(config)):
        return {key: value for key, value in vars(config)["_items"].items() if key != "_wandb"}
    return _Resolved(config)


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

    def __getitem__(self, key: Any) -> object:
        try:
            return self._node[key]
        except Exception as error:
            # The value is missing or cannot be resolved, so the dataset cannot read it either.
            return "unresolved", type(error).__name__


def last_draws(cls: type) -> set[str]:
    """The attributes in which one of MONAI's random transforms keeps what it drew last.

    They are those that MONAI assigns during a call, except for the constructor's arguments.
    """
    assigned, settings = set[str](), set[str]()
    for base in cls.__mro__ if "monai.Randomizable" in lineage(cls) else ():
        for name, method in vars(base).items():
            code = getattr(inspect.unwrap(method), "__code__", None) if callable(method) else None
            if code and name == "__init__":
                settings.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            elif (
                code and name in ("randomize", "__call__") and base.__module__.startswith("monai.")
            ):
                assigned.update(op.argument for op in operations(code) if op.name == "STORE_ATTR")
    return {name for name in assigned if name.lstrip("_") not in settings}

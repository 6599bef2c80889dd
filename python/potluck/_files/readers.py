"""The functions through which code reaches files, and what each of them tells a `Reads`."""

import contextlib
import io
import os
import shlex
from collections.abc import Iterable
from typing import Any

from potluck._files.named import as_path
from potluck._files.reads import RAW_READS, Reads
from potluck._support.interception import Alias, Function, Interception, cover_new_modules, thread

# These are the keywords under which the libraries below take the file that they read.
_SOURCE_KEYWORDS = ("args", "file", "filename", "input_file", "name", "path", "source")


class Noting:
    """Notes the files that the `with` block uses. `counts_bytes` is needed for `unseen_bytes`."""

    def __init__(self, reads: Reads, aliases: Iterable[Alias], counts_bytes: bool) -> None:
        self._reads, self._aliases, self._counts_bytes = reads, aliases, counts_bytes

    def __enter__(self) -> Reads:
        READERS.add(self._reads, self._aliases)
        if self._counts_bytes:
            self._reads.start_counting()
        self._was_muted, thread.is_muted = thread.is_muted, False
        return self._reads

    def __exit__(self, *_: object) -> None:
        thread.is_muted = self._was_muted
        READERS.remove(self._reads)
        self._reads.finish()


class Unheard:
    """Nothing that this thread does in the `with` block is noted or counted."""

    def __enter__(self) -> None:
        self._listeners, self._was_muted = READERS.own_listeners(), thread.is_muted
        for reads in self._listeners:
            reads.pause_counting()
        thread.is_muted = True

    def __exit__(self, *_: object) -> None:
        thread.is_muted = self._was_muted
        for reads in self._listeners:
            reads.resume_counting()


def _path(given: Any, folder: int | None = None) -> bytes | None:
    """None for a descriptor, and for anything that the call itself will refuse."""
    path = as_path(given)
    if path is None or folder is None:
        return path
    try:
        return os.path.join(os.readlink(b"/proc/self/fd/%d" % folder), path)
    except (OSError, TypeError):
        return None


def _open(original: Function, /, file: Any, mode: Any = "r", *rest: Any, **options: Any) -> Any:
    listeners = READERS.listeners()
    if not listeners or not isinstance(mode, str) or (path := _path(file)) is None:
        return original(file, mode, *rest, **options)
    is_read = "r" in mode or "+" in mode
    for reads in listeners:
        if "r" not in mode or "+" in mode:
            reads.note_output(path, is_created="w" in mode or "x" in mode)
        if is_read:
            reads.note(path, is_counted=True)
    opened = original(file, mode, *rest, **options)
    if is_read and (counting := [it for it in listeners if it.is_counting and it.covers(path)]):
        _count_reads(opened, path, counting)
    return opened


def _count_reads(opened: Any, path: bytes, listeners: list[Reads]) -> None:
    """A buffered file finds its raw file's methods by name, so those can be wrapped in place."""
    buffered = getattr(opened, "buffer", opened)
    raw = getattr(buffered, "raw", buffered)

    def counted(read: Function) -> Function:
        def call(*arguments: Any) -> Any:
            got = read(*arguments)
            for reads in () if thread.is_muted else listeners:
                reads.explain(len(got) if type(got) is bytes else got or 0)
            return got

        return call

    def fileno() -> int:
        # Compiled code is about to get the descriptor, as libtiff does from Pillow.
        for reads in () if thread.is_muted else listeners:
            reads.handles.add(path)
        return io.FileIO.fileno(raw)

    if type(raw) is io.FileIO:
        vars(raw)["fileno"] = fileno
        vars(raw).update([(name, counted(getattr(raw, name))) for name in RAW_READS])
        listeners[-1].counted_files.append(raw)


def _os_open(original: Function, /, path: Any, flags: int, *rest: Any, **options: Any) -> Any:
    if (listeners := READERS.listeners()) and (name := _path(path, options.get("dir_fd"))):
        for reads in listeners:
            if flags & os.O_ACCMODE != os.O_RDONLY:
                reads.note_output(name, is_created=bool(flags & (os.O_TRUNC | os.O_EXCL)))
            if flags & os.O_ACCMODE != os.O_WRONLY:
                reads.note(name)
    return original(path, flags, *rest, **options)


def _make_folder(original: Function, /, path: Any, *rest: Any, **options: Any) -> None:
    original(path, *rest, **options)
    if name := _path(path, options.get("dir_fd")):
        for reads in READERS.listeners():
            reads.note_output(name, is_created=True)


def _test(original: Function, /, path: Any, *rest: Any, **options: Any) -> Any:
    if (listeners := READERS.listeners()) and (name := _path(path, options.get("dir_fd"))):
        for reads in listeners:
            reads.note(name)
    return original(path, *rest, **options)


def _list(original: Function, /, path: Any = None) -> Any:
    listeners = READERS.listeners()
    if listeners and (name := _path(".", path) if type(path) is int else _path(path or ".")):
        for reads in listeners:
            reads.note(name, is_listed=True)
    return original(path)


def _source(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The first argument that is not `self`, however it is given."""
    is_first = bool(arguments) and (type(arguments[0]) is list or as_path(arguments[0]))
    named = (options[name] for name in _SOURCE_KEYWORDS if name in options)
    return arguments[0] if is_first else next(named, next(iter(arguments[1:]), None))


def _note_source(source: Any) -> list[Reads]:
    """Notes the files that a reader is given, and returns who has heard of them. A folder is not
    noted, so what is read in it stays unexplained."""
    paths = list(map(_path, source if type(source) is list else [source]))
    listeners = READERS.listeners()
    if not listeners or any(path is None or os.path.isdir(path) for path in paths):
        return []
    for reads in listeners:
        for path in filter(None, paths):
            reads.note(path, is_counted=True)
    return listeners


def _read_whole(original: Function, /, *arguments: Any, **options: Any) -> Any:
    """For compiled code that has read all it needs of a file by the time that it returns."""
    with Unheard() if _note_source(_source(arguments, options)) else contextlib.nullcontext():
        return original(*arguments, **options)


def _from_file(original: Function, /, file: Any, *rest: Any, **options: Any) -> Any:
    """NumPy reads a file that Python has opened through a descriptor of its own."""
    source = file if as_path(file) else getattr(file, "name", None)
    for reads in (listeners := _note_source(source)):
        reads.handles.discard(_path(source))
    with Unheard() if listeners else contextlib.nullcontext():
        return original(file, *rest, **options)


def _open_handle(original: Function, /, *arguments: Any, **options: Any) -> Any:
    """For compiled code that opens a file, and reads it as its handle is used."""
    for reads in _note_source(source := _source(arguments, options)):
        reads.handles.add(_path(source))
    return original(*arguments, **options)


def _open_database(original: Function, /, database: Any, *rest: Any, **options: Any) -> Any:
    if path := _path(database):
        path = path.removeprefix(b"file:").partition(b"?")[0] if options.get("uri") else path
        # SQLite keeps recent changes in a second file.
        for reads in _note_source([path, path + b"-wal"]):
            reads.handles.add(path)
    return original(database, *rest, **options)


def _run_program(original: Function, /, *arguments: Any, **options: Any) -> Any:
    command = _source(arguments, options)
    for reads in READERS.listeners():
        reads.has_run_program = True
        with contextlib.suppress(TypeError, ValueError):
            words = shlex.split(os.fsdecode(command)) if as_path(command) else command
            for path in filter(None, map(_path, words[1:])):
                reads.note(path, is_counted=True)
    return _ignore(original, *arguments, **options)


def _ignore(original: Function, /, *arguments: Any, **options: Any) -> Any:
    with Unheard():
        return original(*arguments, **options)


def _import(original: Function, /, *arguments: Any, **options: Any) -> Any:
    """Files that an import reads are not noted, since the fingerprint covers modules."""
    try:
        return _ignore(original, *arguments, **options)
    finally:
        if not thread.is_muted:
            cover_new_modules()


# pathlib keeps the functions that it uses in these classes, in Python 3.10 and from 3.13 on.
_PATH, _GLOB = "pathlib:_NormalAccessor", "glob:_StringGlobber"
READERS = Interception[Reads](
    {
        _open: [
            "builtins:open",
            "io:open",
            "tarfile:bltn_open",
            "bz2:_builtin_open",
            f"{_PATH}.open",
        ],
        _os_open: ["os:open"],
        _make_folder: ["os:mkdir"],
        _test: ["os:stat", "os:lstat", "os:access", f"{_PATH}.stat", f"{_GLOB}.lstat"],
        _list: [
            "os:listdir",
            "os:scandir",
            f"{_PATH}.listdir",
            f"{_PATH}.scandir",
            f"{_GLOB}.scandir",
        ],
        _read_whole: [
            "cv2:imread",
            "cv2:imreadmulti",
            "pyarrow.csv:read_csv",
            "pyarrow.feather:read_table",
            "pyarrow.json:read_json",
            "pyarrow.parquet:read_table",
            "torch:from_file",
            "torchvision.io:read_file",
            "torchvision.io.image:read_file",
        ],
        _from_file: ["numpy:fromfile"],
        _open_handle: [
            "cv2:FileStorage",
            "cv2:VideoCapture",
            "h5py._hl.files:make_fid",
            "nibabel.openers:Opener.__init__",
            "PIL._imagingft:getfont",
            "pyarrow:OSFile",
            "pyarrow:memory_map",
            "pyarrow.parquet:ParquetFile.__init__",
            "safetensors:safe_open",
            "safetensors.numpy:safe_open",
            "safetensors.torch:safe_open",
            "soundfile:SoundFile.__init__",
        ],
        _open_database: ["sqlite3:connect"],
        _run_program: [
            "multiprocessing.process:BaseProcess.start",
            "os:system",
            "subprocess:Popen.__init__",
        ],
        # These read the machine's files, or make up names, for reasons of their own.
        _ignore: [
            "linecache:checkcache",
            "linecache:updatecache",
            "os:cpu_count",
            "tempfile:_gettempdir",
            "tempfile:_RandomNameSequence.__next__",
        ],
        _import: ["_frozen_importlib:_find_and_load"],
    }
)

"""A file counts however and whenever it was read, or found absent."""

import builtins
import functools
import importlib
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.numpy
from cache_tools import entries
from cv2 import imread
from PIL import Image

import potluck
from compiled_readers import exists_in_c, map_in_c, read_in_c

pytestmark = pytest.mark.slow


def by_arguments(path):
    inner = potluck.cache(lambda: path.read_text(), version="inner")
    return {
        "named": (read_in_c, str(path)),
        "named in a dict": (lambda row: read_in_c(row["image"][0]), {"image": [path]}),
        "named in an object": (lambda row: read_in_c(row.path), types.SimpleNamespace(path=path)),
        "in a named folder": (lambda folder: read_in_c(f"{folder}/sample.txt"), path.parent),
        "mapped in a named folder": (
            lambda at: {"o": "old", "n": "new"}[map_in_c(f"{at}/sample.txt")],
            path.parent,
        ),
        "opened": (lambda _: path.read_text(), 0),
        "opened by NumPy": (lambda _: np.fromfile(path, np.uint8).tobytes().decode(), 0),
        "opened by an inner call": (lambda _: inner(), 0),
    }


@pytest.mark.parametrize("way", by_arguments(Path()))
def test_a_changed_file_is_a_miss_even_with_its_old_size_and_time(way, tmp_path):
    path = tmp_path / "sample.txt"
    path.write_text("old")
    function, argument = by_arguments(path)[way]
    function(argument)
    cached = potluck.cache(function, version="1")
    assert cached(argument) == cached(argument) == "old"
    before = path.stat()
    path.write_text("new")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached(argument) == cached(argument) == "new"
    assert cached.stats().hits == 2


def write_labels(root, labels):
    """Stores the labels in every form that the datasets below read."""
    array = np.array(labels, np.uint8)
    for index, label in enumerate(labels):
        (root / f"{index}.txt").write_text(str(label))
        (root / f"{index}.flag").touch() if label else None
        cv2.imwrite(f"{root}/{index}.png", array[index].reshape(1, 1))
        Image.new("L", (1, 1), label).save(root / f"{index}.tif", compression="tiff_lzw")
        safetensors.numpy.save_file({"label": array[index:][:1]}, f"{root}/{index}.safetensors")
        pyarrow.parquet.write_table(pyarrow.table({"label": [label]}), f"{root}/{index}.parquet")
    np.save(root / "labels.npy", array)
    if not (root / "constant.h5").exists():
        with h5py.File(root / "constant.h5", "w") as file:
            file["zero"] = 0
    with h5py.File(root / "draft.h5", "w") as file:
        file["labels"] = array
    (root / "draft.h5").replace(root / "labels.h5")
    with tarfile.open(root / "labels.tar", "w") as archive:
        for index in range(len(labels)):
            archive.add(root / f"{index}.txt", str(index))
    database = sqlite3.connect(root / "labels.db")
    with database:
        database.execute("drop table if exists labels")
        database.execute("create table labels (label)")
        database.executemany("insert into labels values (?)", zip(labels))
    database.close()


class Labels:
    """`read` gets the dataset and an index. `hold` is called once, as the dataset is made."""

    def __init__(self, root, read, hold=None):
        self.root, self.read, self.held = str(root), read, hold and hold(root)

    def __getitem__(self, index):
        return int(self.read(self, index))


class InLibrary:
    """Keeps what it has read where no fingerprint sees it."""

    def __init__(self, root):
        self.root, self.texts = root, {}

    def __potluck_fingerprint__(self):
        return str(self.root)

    def __getitem__(self, index):
        if not self.texts:
            self.texts = [(self.root / f"{it}.txt").read_text() for it in range(LENGTH)]
        return self.texts[index]


def opens_on_first_use(dataset, index):
    dataset.held = dataset.held or h5py.File(f"{dataset.root}/labels.h5")
    return dataset.held["labels"][index]


def from_hdf5(dataset, index):
    with h5py.File(f"{dataset.root}/labels.h5") as file:
        return file["labels"][index]


def from_tar(dataset, index):
    with tarfile.open(f"{dataset.root}/labels.tar") as archive:
        return archive.extractfile(str(index)).read()


def from_database(connection, index):
    return connection.execute("select label from labels").fetchall()[index][0]


def in_a_thread(dataset, index):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(Path(dataset.root, f"{index}.txt").read_text).result()


def beside_python(dataset, index):
    """What Python reads, twice over, must not hide what compiled code reads."""
    with open(__file__, "rb") as file:
        file.read(10)
    return read_in_c(f"{dataset.root}/{index}.txt")


def beside_a_handle(dataset, index):
    with h5py.File(f"{dataset.root}/constant.h5") as file:
        return file["zero"][()] + int(read_in_c(f"{dataset.root}/{index}.txt"))


LENGTH = 20
READERS = {
    "a memory map": (lambda it, at: it.held[at], lambda root: np.load(root / "labels.npy", "r")),
    "a map for each call": (lambda it, at: np.load(f"{it.root}/labels.npy", "r")[at],),
    "an open file": (
        lambda it, at: os.pread(it.held.fileno(), 1, 128 + at)[0],
        lambda root: open(root / "labels.npy", "rb"),  # noqa: SIM115
    ),
    "h5py, held": (
        lambda it, at: it.held["labels"][at],
        lambda root: h5py.File(root / "labels.h5"),
    ),
    "h5py, on first use": (opens_on_first_use,),
    "h5py, for each call": (from_hdf5,),
    "OpenCV": (lambda it, at: cv2.imread(f"{it.root}/{at}.png", 0)[0, 0],),
    "OpenCV, imported by name": (lambda it, at: imread(f"{it.root}/{at}.png", 0)[0, 0],),
    "OpenCV, held": (lambda it, at: it.held(f"{it.root}/{at}.png", 0)[0, 0], lambda _: cv2.imread),
    "libtiff": (lambda it, at: Image.open(f"{it.root}/{at}.tif").getpixel((0, 0)),),
    "safetensors": (
        lambda it, at: safetensors.numpy.load_file(f"{it.root}/{at}.safetensors")["label"][0],
    ),
    "Arrow": (lambda it, at: pyarrow.parquet.read_table(f"{it.root}/{at}.parquet")[0][0].as_py(),),
    "a tar file": (from_tar,),
    "SQLite": (lambda it, at: from_database(sqlite3.connect(f"{it.root}/labels.db"), at),),
    "SQLite, held": (
        lambda it, at: from_database(it.held, at),
        lambda root: sqlite3.connect(root / "labels.db"),
    ),
    "unknown compiled code": (lambda it, at: read_in_c(f"{it.root}/{at}.txt"),),
    "compiled code beside Python": (beside_python,),
    "a mapping in compiled code": (lambda it, at: map_in_c(f"{it.root}/{at}.txt"),),
    "a test in compiled code": (lambda it, at: exists_in_c(f"{it.root}/{at}.flag"),),
    "compiled code beside a handle": (beside_a_handle,),
    "OpenCV's video reader": (
        lambda it, at: cv2.VideoCapture(f"{it.root}/{at}.png", cv2.CAP_FFMPEG).read()[1][0, 0, 0],
    ),
    "another program": (lambda it, at: subprocess.check_output(["cat", f"{it.root}/{at}.txt"]),),
    "a thread": (in_a_thread,),
    "a test for a file": (lambda it, at: os.path.exists(f"{it.root}/{at}.flag"),),
    "pathlib's test": (lambda it, at: Path(it.root, f"{at}.flag").is_file(),),
    "a pattern": (lambda it, at: len(list(Path(it.root).glob(f"{at}.f*"))),),
    "a library's memory": (lambda it, at: it.held[at], InLibrary),
    "a memo of a library's function": (
        lambda it, at: it.held(f"{it.root}/labels.npy")[at],
        lambda _: functools.cache(np.load),
    ),
    "a memo of its own": (
        lambda it, at: it.held(it.root)[at],
        lambda _: functools.cache(lambda root: np.load(f"{root}/labels.npy")),
    ),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("way", READERS)
def test_a_corrected_label_arrives_and_nothing_else_costs_the_hits(way, tmp_path):
    def trial():
        # A version turns the rechecks off, which could otherwise hide a fault.
        cached = potluck.cache(Labels(tmp_path, *READERS[way]), version="1")
        return [cached[index] for index in range(LENGTH)], cached.stats().hits

    labels = [0] * LENGTH
    for _ in range(2):
        write_labels(tmp_path, labels)
        assert trial()[0] == trial()[0] == labels
        found, hits = trial()
        assert found == labels and hits >= LENGTH - 1
        labels[LENGTH - 3] = 1


@pytest.mark.parametrize("way", ["OpenCV", "a test for a file", "Arrow", "libtiff", "a thread"])
def test_only_the_entry_of_a_changed_file_is_computed_again(way, tmp_path):
    write_labels(tmp_path, [0] * LENGTH)
    cached = potluck.cache(Labels(tmp_path, *READERS[way]), version="1")
    list(map(cached.__getitem__, range(LENGTH)))
    for suffix in ("png", "flag", "parquet", "tif", "txt"):
        (tmp_path / f"7.{suffix}").touch()
    list(map(cached.__getitem__, range(LENGTH)))
    assert cached.stats().misses == LENGTH + 1


def test_files_that_an_unknown_library_keeps_in_its_globals_count(tmp_path_factory, monkeypatch):
    packages, root = (
        tmp_path_factory.mktemp("site-packages", False),
        tmp_path_factory.mktemp("data"),
    )
    (packages / "keeper.py").write_text(
        "kept = {}\n"
        "def label(root, index):\n"
        "    from pathlib import Path\n"
        "    if not kept:\n"
        "        kept.update({it.stem: it.read_text() for it in sorted(Path(root).iterdir())})\n"
        "    return kept[str(index)]\n"
    )
    monkeypatch.syspath_prepend(packages)
    keeper = importlib.import_module("keeper")
    for index in range(40):
        (root / f"{index}.txt").write_text("0")
    for label in (0, 1):
        (root / "9.txt").write_text(str(label))
        keeper.kept.clear()
        cached = potluck.cache(Labels(root, lambda it, at: keeper.label(it.root, at)), version="1")
        assert [cached[0], cached[9], cached[9]] == [0, label, label]
        assert cached.stats().hits == 1


def test_writes_through_a_mapping_show_in_a_running_job(tmp_path):
    labels = np.lib.format.open_memmap(tmp_path / "labels.npy", "w+", np.uint8, (10,))
    cached = potluck.cache(lambda: int(labels[3]), version="1")
    assert [(cached(), cached()) for labels[3] in range(4)] == [(it, it) for it in range(4)]
    assert cached.stats().hits == 4


def test_a_mapped_file_that_is_replaced_gives_each_job_what_it_has_mapped(tmp_path):
    def job(label):
        np.save(tmp_path / "draft.npy", [label])
        (tmp_path / "draft.npy").replace(tmp_path / "labels.npy")
        return potluck.cache(Labels(tmp_path, *READERS["a memory map"]), version="1")

    old = job(1)
    assert old[0] == 1
    new = job(2)
    with pytest.warns(UserWarning, match="not cached"):
        assert [old[0], new[0], old[0], new[0]] == [1, 2, 1, 2]


def test_a_file_that_changes_while_it_is_open_ends_the_caching(tmp_path):
    (tmp_path / "labels").write_text("old")
    with open(tmp_path / "labels") as file:
        cached = potluck.cache(lambda: (file.seek(0), file.read())[1], version="1")
        assert cached() == "old"
        (tmp_path / "labels").write_text("new")
        with pytest.warns(UserWarning, match="changed while the function held it open"):
            assert cached() == "new"


def test_reads_that_nothing_names_are_not_cached_and_the_advice_mends_that(tmp_path):
    (tmp_path / "0.txt").write_text("old")
    backwards = str(tmp_path)[::-1].replace("/", "|")

    def path_of(index):
        return backwards[::-1].replace("|", "/") + f"/{index}.txt"

    cached = potluck.cache(lambda index: read_in_c(path_of(index)), version="1")
    with pytest.warns(UserWarning, match="cannot name.*open.*folder's path") as caught:
        assert cached(0) == cached(0) == "old"
    assert (len(caught), cached.stats().hits) == (1, 0)
    for read in (
        lambda at: Path(path_of(at)).read_text(),
        lambda at: read_in_c(tmp_path / f"{at}.txt"),
    ):
        mended = potluck.cache(read, version="1")
        assert mended(0) == mended(0) == "old" and mended.stats().hits == 1


def test_too_many_files_that_may_be_read_are_not_cached_and_the_advice_mends_that(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("potluck._cache.held_files.MAX_NAMED_FILES", 3)
    for index in range(4):
        (tmp_path / f"{index}.txt").write_text("1")
    cached = potluck.cache(lambda index: map_in_c(tmp_path / f"{index}.txt"), version="1")
    with pytest.warns(UserWarning, match="over 3 files.*path as an argument"):
        assert cached(0) == cached(0) == "1" and cached.stats().hits == 0
    mended = potluck.cache(map_in_c, version="1")
    assert mended(tmp_path / "0.txt") == mended(tmp_path / "0.txt") and mended.stats().hits == 1


def test_a_large_folder_is_not_searched_for_each_of_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr("potluck._cache.bookkeeping._ALLOWED_NANOSECONDS", 0)
    # The allowance is a multiple of the longest check, which one pause of the process can stretch.
    monkeypatch.setattr("potluck._cache.bookkeeping._ALLOWED_CHECKS", 1)
    for index in range(1000):
        (tmp_path / f"{index}.txt").write_text("1")
    cached = potluck.cache(lambda root, index: map_in_c(root / f"{index}.txt"), version="1")
    with pytest.warns(UserWarning, match="takes longer than computing.*one path"):
        assert {cached(tmp_path, index) for index in range(1000)} == {"1"}


def test_a_file_that_appears_is_a_change(tmp_path):
    listing = potluck.cache(lambda: sorted(path.name for path in tmp_path.glob("*")), version="1")
    exists = potluck.cache(os.path.exists, version="1")
    assert (listing(), exists(tmp_path / "a")) == ([], False)
    (tmp_path / "a").touch()
    assert (listing(), exists(tmp_path / "a")) == (["a"], True)


def test_a_folder_that_is_only_tested_for_may_change(tmp_path):
    cached = potluck.cache(lambda: tmp_path.resolve().is_dir(), version="1")
    assert cached()
    (tmp_path / "log").touch()
    assert cached() and cached.stats().hits == 1


def test_nodes_with_their_own_copies_of_a_file_keep_each_others_entries(tmp_path, monkeypatch):
    """A relative path follows the working directory, as a staged file's path follows the node."""
    cached = potluck.cache(read_in_c, version="1")
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "sample").write_text(name)
    for name in "ababab":
        monkeypatch.chdir(tmp_path / name)
        assert cached("sample") == name
    assert cached.stats().hits == 4


def test_the_functions_of_os_work_as_ever_inside_a_call(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/link").symlink_to("nowhere")

    def copy_and_remove():
        shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=True)
        names = os.listdir(tmp_path / "b")
        shutil.rmtree(tmp_path / "b")
        return names, os.stat in os.supports_follow_symlinks

    assert potluck.cache(copy_and_remove)() == (["link"], True)


def test_nothing_is_intercepted_outside_a_call(monkeypatch, cache_dir):
    def functions():
        return [builtins.open, os.stat, os.urandom, cv2.imread, imread, np.random.seed]

    monkeypatch.delattr(sys, "addaudithook")
    before = functions()
    cached = potluck.cache(lambda number: 1 // number + (imread is None))
    cached(1)
    with pytest.raises(ZeroDivisionError):
        cached(0)
    assert list(map(id, functions())) == list(map(id, before)) and entries(cache_dir) == 1

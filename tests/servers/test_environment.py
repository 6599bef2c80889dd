"""Small machines, odd directories, other users and peers that talk nonsense."""

import contextlib
import json
import os
import signal
import socket
import struct
from pathlib import Path

import pytest

from harness import (
    NOBODY,
    TrainerError,
    as_nobody,
    assert_nothing_left,
    feeds,
    hubs,
    needs_root,
    potluck,
    require_namespaces,
    wait_until,
)
from samples import assert_exact

pytestmark = pytest.mark.lengthy


def test_a_tiny_dev_shm_does_not_matter(start):
    require_namespaces("--mount")
    mount = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    prefix = [
        "unshare",
        "--mount",
        *["--map-root-user"] * (os.geteuid() != 0),
        "sh",
        "-c",
        mount,
        "-",
    ]
    trainer = start({"length": 96, "width": 1 << 17}, prefix, batch_size=32, num_workers=2)
    assert_exact(trainer.finish(), 96)


def test_a_sample_may_be_larger_than_the_window(start):
    trainers = [
        start({"length": 50, "width": 4096}, window=100).finish_in_background(2) for _ in range(2)
    ]
    for trainer in trainers:
        assert_exact(trainer.answer(), 50)


def test_a_stale_socket_is_replaced(start, potluck_dir):
    first = start(num_workers=0)
    first.read()
    os.kill(first.pid, signal.SIGSTOP)
    os.kill(*hubs(), signal.SIGKILL)
    first.kill()
    assert os.listdir(potluck_dir)
    second = start()
    assert_exact(second.finish(), 200)
    second.quit()
    assert_nothing_left()


def test_a_very_long_directory_works(start, tmp_path, monkeypatch):
    monkeypatch.setenv("POTLUCK_DIR", str(tmp_path.joinpath(*["long é" * 30] * 5)))
    first, second = start(), start()
    assert_exact(first.finish(), 200)
    assert_exact(second.finish(), 200)
    assert feeds()[0]["hits"] == 200


def test_a_directory_that_is_deleted_is_made_again(start, potluck_dir):
    import shutil

    first = start()
    first.read()
    shutil.rmtree(potluck_dir)
    second = start()
    second.read()
    wait_until(lambda: [len(feed["trainers"]) for feed in feeds()] == [2])
    assert_exact(first.finish(2), 200)


@pytest.mark.parametrize("kind", ["unwritable", "a file", "open to all"])
def test_without_a_usable_directory_the_trainer_works_alone(start, tmp_path, monkeypatch, kind):
    (tmp_path / "file").touch()
    tmp_path.chmod(0o777)
    path = {"unwritable": "/proc/potluck", "a file": tmp_path / "file", "open to all": tmp_path}
    monkeypatch.setenv("POTLUCK_DIR", str(path[kind]))
    trainer = start()
    assert_exact(trainer.finish(2), 200)
    assert trainer.log().count("Set POTLUCK_DIR") == 1


@pytest.mark.parametrize("share", [None, "test"])
@pytest.mark.parametrize("limit", [16, 23, 40])
def test_running_out_of_descriptors_says_what_to_change(start, share, limit):
    trainer = start({}, ["prlimit", f"--nofile={limit}"], num_workers=12, share=share)
    with pytest.raises(TrainerError, match="ulimit -n"):
        trainer.finish()
    trainer.quit()
    assert_nothing_left()


def connect(path):
    peer = socket.socket(socket.AF_UNIX)
    peer.settimeout(20)
    peer.connect(str(path))
    return peer


def read_to_end(peer):
    with peer, contextlib.suppress(ConnectionResetError):
        return b"".join(iter(lambda: peer.recv(4096), b""))
    return b""


@needs_root
def test_another_user_gets_not_a_byte(start, potluck_dir):
    trainer = start()
    trainer.read()
    (path,) = Path(potluck_dir).iterdir()
    with as_nobody(), pytest.raises(PermissionError):
        connect(path)
    path.parent.chmod(0o755)
    path.chmod(0o777)
    with as_nobody():
        peer = connect(path)
    assert read_to_end(peer) == b""
    assert_exact(trainer.finish(), 200)


@needs_root
def test_another_user_cannot_pose_as_the_hub(start, potluck_dir):
    first = start()
    first.read()
    (path,) = Path(potluck_dir).iterdir()
    first.quit()
    assert_nothing_left()
    with socket.socket(socket.AF_UNIX) as impostor:
        impostor.bind(str(path))
        with as_nobody():
            impostor.listen()
        second = start()
        assert_exact(second.finish(), 200)
        assert "belongs to another user" in second.log()
        assert read_to_end(impostor.accept()[0]) == b""


@needs_root
def test_another_users_directory_is_refused(start, potluck_dir):
    os.chown(potluck_dir, NOBODY, NOBODY)
    trainer = start()
    assert_exact(trainer.finish(), 200)
    assert "belongs to another user" in trainer.log()
    assert os.listdir(potluck_dir) == []


def test_nonsense_drops_that_one_connection(start, potluck_dir):
    trainer = start()
    trainer.read()
    (path,), (hub,) = Path(potluck_dir).iterdir(), hubs()
    with connect(path) as peer:
        peer.sendall(b"p")
        greeting = peer.recv(16)
    for sent, complaint in [
        (b"GET / HTTP/1.1\r\n", b"not this version"),
        (greeting[:8] + bytes(8), b"not this version"),
        (greeting + struct.pack("<I", 1 << 31), b"over the limit"),
        (greeting + struct.pack("<I", 3) + b"\xff\xff\xff", b"malformed"),
        (greeting + struct.pack("<I", 2) + b"\x05\x00", b"wrong kind of peer"),
    ]:
        peer = connect(path)
        peer.sendall(sent)
        assert complaint in read_to_end(peer)
    assert_exact(trainer.finish(2), 200)
    assert hubs() == [hub]


def test_status_reports_a_hub_that_does_not_answer(start):
    start().finish()
    (hub,) = hubs()
    os.kill(hub, signal.SIGSTOP)
    try:
        assert json.loads(potluck("status", "--json"))["unreadable"] == ["its hub does not answer"]
    finally:
        os.kill(hub, signal.SIGCONT)

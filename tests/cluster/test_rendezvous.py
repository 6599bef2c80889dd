import itertools
import re
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta

import psutil
import pytest

from potluck.errors import InvalidArgument
from potluck.rendezvous import (
    PeriodicTimer,
    delay,
    is_this_host,
    parse_config,
    parse_endpoint,
    parse_port,
)

CONFIGS = {
    " y= 2 ,z=3=4, x =1,p=a/b": {"x": "1", "y": "2", "z": "3=4", "p": "a/b"},
    "x=1,x=2": {"x": "2"},
    "": {},
    " ": {},
}
ENDPOINTS = {
    "node-1.example:0": ("node-1.example", 0),
    "10.1.2.3:65535": ("10.1.2.3", 65535),
    "my_host:80": ("my_host", 80),
    "[2001:db8::1]:123": ("2001:db8::1", 123),
    "node": ("node", 7),
    " Node:1\r\n": ("Node", 1),
    "10.1.2.3": ("10.1.2.3", 7),
    "[2001:db8::1]": ("2001:db8::1", 7),
    None: ("localhost", 7),
    "": ("localhost", 7),
    " ": ("localhost", 7),
}


def test_both_modules_are_attributes_of_the_package_and_need_no_torch():
    code = "import potluck, sys; potluck.cluster.detect, potluck.rendezvous.delay"
    subprocess.run([sys.executable, "-c", code + "; assert 'torch' not in sys.modules"], check=True)


def test_configs_and_endpoints_read_as_they_do_in_torch():
    from torch.distributed.elastic.rendezvous import utils

    for text, options in CONFIGS.items():
        assert parse_config(text) == options == utils._parse_rendezvous_config(text)
    for text, address in ENDPOINTS.items():
        assert parse_endpoint(text, 7) == address == utils.parse_rendezvous_endpoint(text, 7)


@pytest.mark.parametrize("text", ["x=1,", "x=1,,z=2", "x=1, ,z=2", "x=1,= ,z=2", " , "])
def test_an_option_without_a_name_shows_the_form(text):
    with pytest.raises(InvalidArgument, match="<key1>=<value1>"):
        parse_config(text)


@pytest.mark.parametrize("text", ["y=1,x,z=2", "y=1,x=,z=2", " x "])
def test_an_option_without_a_value_is_named(text):
    with pytest.raises(InvalidArgument, match='"x"'):
        parse_config(text)


def test_ports():
    assert [parse_port(text) for text in ["0", "00080", "99999"]] == [0, 80, 99999]
    for text in ["", " 1", "1 ", "1\n", "abc", "+1", "123456", "\u0661", None]:
        assert parse_port(text) is None


@pytest.mark.parametrize("address", ["::1", "2001:db8::1"])
def test_a_bare_ipv6_address_has_no_port(address):
    assert parse_endpoint(address, 7) == (address, 7)


@pytest.mark.parametrize("text", ["~", "~:1", ":1", "node :1", "[]", "http://node:1", "[node]:1"])
def test_bad_hosts(text):
    with pytest.raises(InvalidArgument, match=re.escape(f'host of the endpoint "{text}"')):
        parse_endpoint(text, 7)


@pytest.mark.parametrize("port", ["", "abc", "-1", "-", "65536", "70000"])
def test_bad_ports(port):
    with pytest.raises(InvalidArgument, match=f'port of the endpoint "node:{port}"'):
        parse_endpoint(f"node:{port}", 7)


def test_a_bad_default_port():
    with pytest.raises(InvalidArgument, match="70000"):
        parse_endpoint("node", 70000)


def test_this_machine_is_known_without_dns():
    interfaces = itertools.chain(*psutil.net_if_addrs().values())
    addresses = [found.address for found in interfaces if found.family == socket.AF_INET]
    for host in ["localhost", socket.gethostname().upper(), *addresses]:
        assert is_this_host(host)
    assert not is_this_host("0.0.0.0")


def test_lookup_replaces_dns():
    def lookup(name):
        if name == "unknown":
            raise socket.gaierror
        return {"alias": ["203.0.113.1", "127.0.1.1"], "elsewhere": ["203.0.113.1"]}[name]

    assert is_this_host("alias", lookup)
    assert not is_this_host("elsewhere", lookup)
    assert not is_this_host("unknown", lookup)
    with pytest.raises(KeyError):
        is_this_host("mistake", lookup)


def test_delay(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    delay(1.5)
    assert slept.pop() == 1.5
    for _ in range(500):
        delay((2, 3))
    assert 2 <= min(slept) < 2.1 and 2.9 < max(slept) <= 3
    for wrong in [-1, float("nan"), (-1, 1), "1"]:
        with pytest.raises(InvalidArgument, match="a delay"):
            delay(wrong)


def running(name):
    return name in [thread.name for thread in threading.enumerate()]


def started(*arguments, **options):
    timer = PeriodicTimer(*arguments, **options)
    timer.set_name("beat")
    timer.start()
    return timer


@pytest.mark.parametrize("interval", [0.01, timedelta(milliseconds=10)])
def test_a_timer_waits_an_interval_before_each_call(interval):
    times, called = [time.monotonic()], threading.Semaphore(0)

    def note(into, *, function):
        into.append(function())
        called.release()

    timer = started(interval, note, times, function=time.monotonic)
    assert all(called.acquire(timeout=60) for _ in range(3))
    timer.cancel()
    assert min(later - earlier for earlier, later in itertools.pairwise(times)) >= 0.01


def test_a_timer_starts_once_and_is_cancelled_any_number_of_times():
    timer = started(3600, pytest.fail)
    assert running("beat") and timer.name == "beat"
    with pytest.raises(RuntimeError, match="already started"):
        timer.start()
    with pytest.raises(RuntimeError, match="already started"):
        timer.set_name("other")
    timer.cancel()
    assert not running("beat")
    timer.cancel()
    with pytest.raises(RuntimeError, match="already started"):
        timer.start()
    PeriodicTimer(1, print).cancel()


def test_dropping_a_timer_ends_its_thread():
    timer = started(3600, pytest.fail)
    del timer
    assert not running("beat")


def test_a_timer_cancels_itself():
    threads, called = [], threading.Event()

    def stop():
        timer.cancel()
        threads.append(threading.current_thread())
        called.set()

    timer = PeriodicTimer(0.001, stop)
    timer.start()
    assert called.wait(60)
    threads[0].join()
    assert len(threads) == 1


def test_a_timer_holds_up_neither_a_forked_child_nor_the_exit():
    code = """
import os, potluck
timer = potluck.rendezvous.PeriodicTimer(1e-5, int)
timer.start()
if os.fork():
    assert os.wait()[1] == 0
else:
    timer.cancel()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize("interval", [0, -1, float("nan"), "1"])
def test_bad_intervals(interval):
    with pytest.raises(InvalidArgument, match="interval"):
        PeriodicTimer(interval, print)

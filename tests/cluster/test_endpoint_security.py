"""Who gets in at an endpoint, and what may cross it."""

import subprocess
import sys
from pathlib import Path

import pytest
from hosts import TOKEN, finish

from harness import TrainerError, wait_until
from potluck import DataLoader
from samples import assert_exact

pytestmark = pytest.mark.slow

READ_OBJECTS = """
import fractions, sys
from potluck import DataLoader

dataset = [fractions.Fraction(index, 7) for index in range(20)]
options = {"shuffle": True, "num_workers": 1, "share": "objects", "endpoint": sys.argv[1]}
print(sorted(DataLoader(dataset, batch_size=None, output="numpy", **options)) == dataset)
"""
OTHER_VERSION = """
import os
from pyarrow import flight

headers = [(b"authorization", b"Bearer " + os.environb[b"POTLUCK_TOKEN"])]
options = flight.FlightCallOptions(headers=[*headers, (b"potluck-version", b"0.0.0")])
list(flight.connect("grpc://n1:29600").list_flights(options=options))
"""
OLD_GATEWAY = """
import grpc, concurrent.futures

class Refusal(grpc.GenericRpcHandler):
    def service(self, details):
        refuse = lambda _, context: context.abort(grpc.StatusCode.FAILED_PRECONDITION, "0.0.0")
        return grpc.stream_stream_rpc_method_handler(refuse)

server = grpc.server(concurrent.futures.ThreadPoolExecutor(2), [Refusal()])
server.add_insecure_port("n1:29600")
server.start()
server.wait_for_termination()
"""
GARBAGE = """
import os, socket
with socket.create_connection(("n1", 29600), timeout=30) as connection:
    connection.sendall(os.urandom(4096))
    try:
        while connection.recv(4096):
            pass
    except ConnectionError:
        pass
"""
IDLERS = """
import contextlib, socket, sys
connections = [socket.create_connection(("n1", 29600), timeout=60) for _ in range(400)]
connections[-1].sendall(b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n")
print("connected", flush=True)
for connection in connections:
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass
"""


def certificate(folder, name):
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=n1"
    extensions = ["-addext", "subjectAltName=DNS:n1", "-addext", "basicConstraints=CA:FALSE"]
    command = ["openssl", *request.split(), *extensions, "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def test_no_port_opens_without_an_endpoint(hosts):
    hosts[0].trainer({}, endpoint=None).read()
    assert hosts[0].feeds() and not hosts[0].open_ports()


def test_the_variable_is_an_endpoint_too_and_the_token_shows_nowhere(hosts, tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\r\n")
    hosts[1].variables |= {"POTLUCK_TOKEN": "", "POTLUCK_TOKEN_FILE": str(tmp_path / "token")}
    trainers = []
    for host in hosts[:2]:
        host.variables["POTLUCK_ENDPOINT"] = " N1:4000, Read_Timeout=5 "
        trainers.append(host.trainer({}, endpoint=None))
        trainers[-1].read()
    assert hosts[0].open_ports() == {4000} and len(hosts[0].feeds()[0]["trainers"]) == 2
    shown = [word for host in hosts for process in host.processes() for word in process.cmdline()]
    shown += [trainer.log() for trainer in trainers]
    shown += [str(path) for path in Path(hosts[1].variables["POTLUCK_DIR"]).iterdir()]
    assert not any(TOKEN in text for text in shown)


@pytest.mark.parametrize(
    ("token", "message"),
    [("not-the-same-as-the-others", "wrong token"), ("", "token is required"), ("short", "16 to")],
)
def test_a_wrong_token(hosts, token, message):
    hosts[0].trainer({}).read()
    hosts[1].variables["POTLUCK_TOKEN"] = token
    with pytest.raises(TrainerError, match=message):
        hosts[1].trainer({}).read()
    assert len(hosts[0].feeds()[0]["trainers"]) == 1


@pytest.mark.parametrize(
    ("server", "message"),
    [
        (["-m", "http.server", "--bind", "n1", "29600"], "wrong endpoint"),
        (["-c", OLD_GATEWAY], "wrong version: n1:29600 runs Potluck 0.0.0"),
    ],
    ids=["endpoint", "version"],
)
def test_something_else_listens_there(hosts, server, message):
    hosts[0].start(sys.executable, *server)
    wait_until(hosts[0].open_ports)
    with pytest.raises(TrainerError, match=message):
        hosts[1].trainer({}).read()


def test_the_gateway_refuses_another_version_and_garbage_and_goes_on(hosts):
    hosts[0].trainer({}).read()
    assert "precondition" in hosts[1].start(sys.executable, "-c", OTHER_VERSION).communicate()[1]
    finish(hosts[1].start(sys.executable, "-c", GARBAGE))
    assert_exact(hosts[1].trainer({}).finish(), 200)
    assert len(hosts[0].feeds()[0]["trainers"]) == 2


def test_idle_connections_lock_nobody_out_and_are_closed(hosts):
    hosts[0].trainer({}, prefix=["prlimit", "--nofile=256"]).read()
    early = hosts[1].trainer({})
    early.read()
    idlers = hosts[2].start(sys.executable, "-c", IDLERS)
    assert idlers.stdout.readline() == "connected\n"
    late = hosts[2].trainer({})
    assert_exact(late.finish(), 200)
    finish(idlers)
    assert_exact(early.finish(2), 200)
    assert len(hosts[0].feeds()[0]["trainers"]) == 3
    assert "cannot reach" not in late.log() and "was lost" not in early.log()


def test_tls(hosts, tmp_path):
    (cert, key), (stranger, _) = certificate(tmp_path, "own"), certificate(tmp_path, "stranger")
    hosts[0].trainer({}, endpoint=f"auto,tls_cert={cert},tls_key={key}").read()
    assert_exact(hosts[1].trainer({}, endpoint=f"auto,tls_ca={cert}").finish(), 200)
    assert len(hosts[0].feeds()[0]["trainers"]) == 2
    for endpoint, message in [(f"auto,tls_ca={stranger}", "certificate"), ("auto", "without TLS")]:
        with pytest.raises(TrainerError, match=message):
            hosts[2].trainer({}, endpoint=endpoint).read()


def test_objects_cross_pickled_only_if_that_is_allowed(hosts):
    hosts[0].trainer({}).read()
    read = [sys.executable, "-c", READ_OBJECTS]
    errors = hosts[1].start(*read, "auto").communicate()[1]
    assert "Fraction" in errors and "allow_pickle" in errors
    assert finish(hosts[1].start(*read, "auto,allow_pickle=true")) == "True\n"


@pytest.mark.parametrize(
    "endpoint",
    [
        "n1:99999",
        "n1:0",
        "n1,colour=red",
        "n1,is_host=maybe",
        "n1,token=secret",
        "n1,join_timeout=x",
    ],
)
def test_a_bad_endpoint_is_named(endpoint, variables):
    variables(POTLUCK_TOKEN=TOKEN)
    with pytest.raises(ValueError, match="endpoint"):
        DataLoader(range(4), share="name", endpoint=endpoint)

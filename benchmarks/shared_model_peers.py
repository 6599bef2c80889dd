"""The small model of shared_model.py, served by mosec or LitServe on loopback.

There are two clients, each on one kept-alive connection: Python's own, which is lighter than
requests or httpx, and HTTP written by hand on a socket, which shows the server at its best.
"""

import base64
import contextlib
import functools
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np

INPUTS, HIDDEN, OUTPUTS = 128, 256, 32


def load_network():
    random = np.random.default_rng(0)
    first = random.standard_normal((INPUTS, HIDDEN), np.float32)
    second = random.standard_normal((HIDDEN, OUTPUTS), np.float32)
    return lambda batch: np.maximum(batch @ first, 0) @ second


def to_rows(data):
    return np.frombuffer(data, np.float32).reshape(1, -1)


def standard_client(port):
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def post(path, kind, body):
        connection.request("POST", path, body, {"Content-Type": f"application/{kind}"})
        reply = connection.getresponse()
        if reply.status != 200:
            raise ConnectionError(reply.status)
        return reply.read()

    return post


def bare_client(port):
    connection = socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    replies = connection.makefile("rb")

    def post(path, kind, body):
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/{kind}\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        if b" 200 " not in (status := replies.readline()):
            raise ConnectionError(status)
        while (line := replies.readline()).strip():
            if line[:15].lower() == b"content-length:":
                length = int(line[15:])
        return replies.read(length)

    return post


CLIENTS = {"http.client": standard_client, "a bare socket": bare_client}


def connect(port, peer, client="http.client"):
    post = CLIENTS[client](port)

    def call_litserve(row):
        reply = post("/predict", "json", b'{"row":"%s"}' % base64.b64encode(row))
        return to_rows(base64.b64decode(json.loads(reply)["row"]))

    if peer == "mosec":
        return lambda row: to_rows(post("/inference", "octet-stream", row.tobytes()))
    return call_litserve


@contextlib.contextmanager
def serve(peer, batch_size):
    """Starts a server, and gives a function that connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    settings = {"PEER": peer, "PORT": str(port), "BATCH_SIZE": str(batch_size)}
    with subprocess.Popen(
        [sys.executable, __file__], env=os.environ | settings, start_new_session=True, **quiet
    ) as server:
        try:
            deadline = time.monotonic() + 60
            while True:
                try:
                    connect(port, peer)(np.zeros((1, INPUTS), np.float32))
                    break
                except ConnectionError:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)
            yield functools.partial(connect, port, peer)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


# Both peers spawn workers, which run this file again and look their class up by name.
PEER, BATCH_SIZE = os.environ.get("PEER"), int(os.environ.get("BATCH_SIZE", 1))

if PEER == "mosec":
    os.environ |= {"MOSEC_ADDRESS": "127.0.0.1", "MOSEC_PORT": os.environ["PORT"]}
    os.environ |= {"MOSEC_LOG_LEVEL": "error"}
    import mosec

    class MosecWorker(mosec.Worker):
        network = staticmethod(load_network())
        deserialize = staticmethod(to_rows)
        serialize = staticmethod(np.ndarray.tobytes)

        def forward(self, rows):
            if BATCH_SIZE == 1:
                return self.network(rows)
            return list(self.network(np.concatenate(rows)))

    if __name__ == "__main__":
        server = mosec.Server()
        server.append_worker(MosecWorker, max_batch_size=BATCH_SIZE, max_wait_time=2)
        server.run()

if PEER == "LitServe":
    import litserve

    class LitServeWorker(litserve.LitAPI):
        def setup(self, device):
            self.network = load_network()

        def decode_request(self, request):
            return to_rows(base64.b64decode(request["row"]))[0]

        def predict(self, rows):
            return self.network(rows)

        def encode_response(self, row):
            return {"row": base64.b64encode(row).decode()}

    if __name__ == "__main__":
        worker = LitServeWorker(max_batch_size=BATCH_SIZE, batch_timeout=0.002)
        server = litserve.LitServer(worker, accelerator="cpu", fast_queue=True)
        server.run("127.0.0.1", os.environ["PORT"], log_level="error", generate_client_file=False)

"""Hosts as network namespaces on one bridge. Nothing in them can reach anything else."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import psutil
from simulated import POTLUCK

from harness import SUPPORT, Trainer, descendants
from jobs.launch import LOCAL_ONLY

TOKEN = "the-same-on-every-host"
SYSTEM = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}


class Network(contextlib.ExitStack):
    """A user namespace with a hosts file of its own, and at first no interface but loopback."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self._names, self._count = folder, folder / "hosts", 0
        self._names.write_text(f"127.0.0.1 localhost {os.uname().nodename}\n")
        self._pid = self._hold(["unshare", "-rnm"], 'mount --bind "$0" /etc/hosts', self._names)
        self.prefix = self._entrance(self._pid)

    def _hold(self, unshare, setup, argument):
        script = f"ip link set lo up && {setup} && echo ready && exec cat"
        command = [*unshare, "sh", "-c", script, argument]
        holder = subprocess.Popen(command, env=SYSTEM, stdin=-1, stdout=-1)
        assert self.enter_context(holder).stdout.readline() == b"ready\n"
        return holder.pid

    def _entrance(self, pid, *more):
        spaces = ["-U", "-n", "-m", *more, "--preserve-credentials"]
        return ["nsenter", f"-t{pid}", *spaces, f"--wd={self.folder}"]

    def ip(self, *commands, prefix=None):
        batch = "\n".join(commands).encode()
        command = [*(prefix or self.prefix), "ip", "-batch", "-"]
        subprocess.run(command, input=batch, env=SYSTEM, check=True)

    def name(self, *names):
        """Give names to addresses of loopback."""
        with self._names.open("a") as file:
            file.writelines(f"127.0.0.{at} {name}\n" for at, name in enumerate(names, 2))

    def host(self, name, **variables):
        if not self._count:
            self.ip("link add switch type bridge", "link set switch up")
        self._count += 1
        port, address = f"port{self._count}", f"192.0.2.{self._count}"
        pid = self._hold([*self.prefix, "unshare", "-nu"], 'hostname "$0"', name)
        entrance = self._entrance(pid, "-u")
        self.ip(f"link add {port} type veth peer eth0 netns {pid}")
        self.ip(f"link set {port} master switch up")
        self.ip(f"address add {address}/24 dev eth0", "link set eth0 up", prefix=entrance)
        with self._names.open("a") as file:
            file.write(f"{address} {name}\n")
        return Host(self, name, pid, port, entrance, variables)

    def launch(self, *arguments, **variables):
        return self.start([*self.prefix, *POTLUCK, "launch", *arguments], LOCAL_ONLY | variables)

    def start(self, command, variables):
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.enter_context(process)
        # SIGKILL would leave torchrun's ranks behind.
        self.callback(process.terminate)
        return process


class Host:
    """It has a name, an address, a scheduler's variables and a runtime directory of its own."""

    def __init__(self, network, name, pid, port, entrance, variables):
        self.name, self._network, self._pid, self._port = name, network, pid, port
        self._entrance = entrance
        self._directory = tempfile.mkdtemp(dir=os.environ["POTLUCK_DIR"])
        self.variables = {
            "POTLUCK_DIR": self._directory,
            "POTLUCK_TOKEN": TOKEN,
            "PYTHONPATH": os.pathsep.join([str(SUPPORT), *_python_path()]),
            "GLOO_SOCKET_IFNAME": "eth0",
            **variables,
        }

    def trainer(self, dataset, prefix=(), **options):
        options = {"endpoint": "auto", **options}
        if prefix:
            options["prefix"] = [*self._entrance, *prefix]
        else:
            kinds = "user", "net", "mnt", "uts"
            options["namespaces"] = [f"/proc/{self._pid}/ns/{kind}" for kind in kinds]
        folder = self._network.folder
        trainer = Trainer(dataset, variables=self.variables, directory=folder, **options)
        self._network.callback(trainer.discard)
        return trainer

    def start(self, *command):
        return self._network.start([*self._entrance, *command], self.variables)

    def potluck(self, *arguments):
        return self.start(*POTLUCK, *arguments)

    def feeds(self):
        return json.loads(finish(self.potluck("status", "--json")))["feeds"]

    def servers(self, role):
        """The processes that are a "Gateway" or a "Relay"."""
        return [process for process in self.processes() if f'{{"{role}"' in _command(process)]

    def processes(self):
        return descendants(self._directory)

    def crash(self):
        """Vanish without a word, as when the power fails."""
        self.cut()
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def cut(self):
        """Drop every packet. The host's own interface stays up."""
        self._network.ip(f"link set {self._port} nomaster")

    def mend(self):
        self._network.ip(f"link set {self._port} master switch")

    def received_bytes(self):
        lines = Path(f"/proc/{self._pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if "eth0:" in line)

    def open_ports(self):
        tables = [Path(f"/proc/{self._pid}/net", name) for name in ("tcp", "tcp6")]
        rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()]
        return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}


def _python_path():
    return filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))


def _command(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def finish(process, status=0):
    output, errors = process.communicate(timeout=150)
    assert process.returncode == status, errors
    return output

"""The hosts of a job, from its scheduler's own description. No resolver uses the network."""

import functools
import numbers
import os
from collections.abc import Mapping, Sequence

from potluck import _native
from potluck._native import TASK_PORT, ClusterCore
from potluck.errors import InvalidArgument

__all__ = [
    "ClusterSpec",
    "KubernetesResolver",
    "LocalResolver",
    "Resolver",
    "SageMakerResolver",
    "SlurmResolver",
    "TFConfigResolver",
    "TorchrunResolver",
    "UnionResolver",
    "detect",
]


class ClusterSpec:
    """Job names, each with the `host:port` addresses of its tasks in order."""

    def __init__(self, jobs: "ClusterSpec | Mapping[str, Sequence[str]]") -> None:
        try:
            self._jobs = _native.check_jobs(
                jobs.as_dict() if isinstance(jobs, ClusterSpec) else {**jobs}
            )
        except TypeError as error:
            raise InvalidArgument(
                f"a cluster maps job names to lists of addresses, unlike {jobs!r:.200}"
            ) from error

    @classmethod
    def from_tf_config(cls, text: str) -> "ClusterSpec":
        """The cluster in a value of `TF_CONFIG`."""
        return cls(_native.read_tf_config(text))

    def as_dict(self) -> dict[str, list[str]]:
        """A copy of the jobs, which TensorFlow's `ClusterSpec` accepts too."""
        return {job: list(addresses) for job, addresses in self._jobs.items()}

    def to_tf_config(
        self, task_type: str | None = None, task_id: int | None = None, rpc_layer: str | None = None
    ) -> str:
        """A value for `TF_CONFIG`."""
        return _native.write_tf_config(self._jobs, task_type, _index(task_id), rpc_layer)

    def __eq__(self, other: object) -> bool:
        return self._jobs == other._jobs if isinstance(other, ClusterSpec) else NotImplemented

    def __repr__(self) -> str:
        return f"ClusterSpec({self._jobs!r})"


class Resolver:
    """The base of the resolvers. Each reads its source anew at each use.

    The task's type, id and RPC layer come from the first of these that has them: the arguments
    of a call, the resolver's attributes, and the source.
    `port` is the port of each host's first task.
    """

    _source: str
    _resource_config: str | None = None

    def __init__(
        self,
        port: int = TASK_PORT,
        task_type: str | None = None,
        task_id: int | None = None,
        rpc_layer: str | None = None,
    ) -> None:
        if not isinstance(port, numbers.Integral) or not 0 <= port <= 65535:
            raise InvalidArgument(f"port must be from 0 to 65535, not {port!r}")
        self._port: int = port
        self.task_type, self.task_id, self.rpc_layer = task_type, task_id, rpc_layer

    def cluster_spec(self) -> ClusterSpec:
        """The tasks on the hosts whose names are known."""
        return ClusterSpec(self._read().jobs())

    def hosts(self) -> list[str]:
        """The hosts whose names are known, in the same order on every host."""
        return self._read().hosts()

    def leader(self) -> str:
        """The first host that trains. Every host of the job gets the same answer."""
        return self._read().leader()

    def master(
        self, task_type: str | None = None, task_id: int | None = None, rpc_layer: str | None = None
    ) -> str:
        """The address of this task, or of the one named. A lone or unknown task's is empty."""
        return self._resolve().overridden(task_type, _index(task_id), rpc_layer).master()

    @property
    def task_type(self) -> str | None:
        """The name of this task's job."""
        return self._read().task()[0] if self._task_type is None else self._task_type

    @task_type.setter
    def task_type(self, value: str | None) -> None:
        self._task_type = value

    @property
    def task_id(self) -> int | None:
        """This task's position in its job."""
        return self._read().task()[1] if self._task_id is None else self._task_id

    @task_id.setter
    def task_id(self, value: int | None) -> None:
        self._task_id = _index(value)

    @property
    def rpc_layer(self) -> str | None:
        """The scheme that `master()` puts before an address, such as `grpc`."""
        return self._read().task()[2] if self._rpc_layer is None else self._rpc_layer

    @rpc_layer.setter
    def rpc_layer(self, value: str | None) -> None:
        self._rpc_layer = value

    def _read(self) -> ClusterCore:
        return ClusterCore(self._source, self._port, self._resource_config)

    def _resolve(self) -> ClusterCore:
        return self._read().overridden(self._task_type, self._task_id, self._rpc_layer)


class SageMakerResolver(Resolver):
    """Reads the `SM_*` variables, and `resource_config` for those that are missing.

    That file is by default `input/config/resourceconfig.json` in `SAGEMAKER_BASE_DIR` or `/opt/ml`.
    """

    _source = "SageMaker"

    def __init__(
        self,
        port: int = TASK_PORT,
        task_type: str | None = None,
        task_id: int | None = None,
        rpc_layer: str | None = None,
        *,
        resource_config: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(port, task_type, task_id, rpc_layer)
        self._resource_config = None if resource_config is None else os.fspath(resource_config)


class SlurmResolver(Resolver):
    """Reads the node list of the step, or else of the job."""

    _source = "Slurm"


class KubernetesResolver(Resolver):
    """Works out the pods of an Indexed Job, a JobSet or a PyTorchJob from their names."""

    _source = "Kubernetes"


class TFConfigResolver(Resolver):
    """Reads `TF_CONFIG`, whose tasks have ports of their own."""

    _source = "TF_CONFIG"

    def __init__(
        self, task_type: str | None = None, task_id: int | None = None, rpc_layer: str | None = None
    ) -> None:
        super().__init__(TASK_PORT, task_type, task_id, rpc_layer)


class TorchrunResolver(Resolver):
    """Reads the variables of a torchrun worker, which name only the first host."""

    _source = "torchrun"


class LocalResolver(Resolver):
    """A job of one host, `localhost`."""

    _source = "local"


class UnionResolver(Resolver):
    """The hosts and tasks of several resolvers, one after another. The first has the leader."""

    def __init__(
        self,
        *resolvers: Resolver,
        task_type: str | None = None,
        task_id: int | None = None,
        rpc_layer: str | None = None,
    ) -> None:
        if not resolvers or not all(isinstance(member, Resolver) for member in resolvers):
            raise InvalidArgument(f"a union takes one resolver or more, not {resolvers!r}")
        super().__init__(TASK_PORT, task_type, task_id, rpc_layer)
        self._resolvers = resolvers

    def _read(self) -> ClusterCore:
        clusters = (resolver._resolve() for resolver in self._resolvers)
        return functools.reduce(ClusterCore.union, clusters)


_KINDS: list[type[Resolver]] = [
    SageMakerResolver,
    SlurmResolver,
    KubernetesResolver,
    TFConfigResolver,
    TorchrunResolver,
    LocalResolver,
]


def detect() -> Resolver:
    """The resolver for whatever started this process. A scheduler comes before torchrun."""
    return {kind._source: kind for kind in _KINDS}[_native.detect_source()]()


def _index(task_id: int | None) -> int | None:
    if task_id is None or (isinstance(task_id, numbers.Integral) and 0 <= task_id < 2**32):
        return task_id
    raise InvalidArgument(f"task_id must be a task's position, not {task_id!r}")

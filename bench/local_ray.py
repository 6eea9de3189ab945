"""A Ray cluster of several nodes on this machine that reaches nothing outside it, for tests and benchmarks.

By default Ray asks cloud metadata addresses which cloud it is in, and reports to its makers even that reporting is off.
`python bench/local_ray.py ARGUMENTS` runs `python ARGUMENTS` where neither happens, in a network of only loopback.
"""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

ISOLATED = sys.executable, __file__
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or else it finds its address by connecting to a public one
    "RAY_raylet_start_wait_time_s": "120",
    "LOADERPOOL_ONLY_LOOPBACK": "1",
}
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP


class LocalCluster:
    """A head node without CPUs, where the trainer is, and the nodes that `add_node` starts."""

    def __init__(self, cluster: Any, node_options: dict[str, Any]) -> None:
        self._cluster, self._node_options, self.address = cluster, node_options, cluster.address

    def add_node(self, cpus: int, **options: Any) -> Any:
        return self._cluster.add_node(num_cpus=cpus, **self._node_options, **options)

    def remove_node(self, node: Any) -> None:
        self._cluster.remove_node(node, allow_graceful=False)


@contextlib.contextmanager
def local_cluster(cpus: Sequence[int], store_bytes: int = 200 << 20) -> Iterator[LocalCluster]:
    """Connects to a new cluster, with a node for each number of CPUs."""
    if not _SETTINGS.items() <= os.environ.items():
        raise RuntimeError(f"Ray is started only under `python {__file__} ...`")
    import ray
    from ray.cluster_utils import Cluster

    node = {"node_ip_address": "127.0.0.1", "object_store_memory": store_bytes}
    # A lost node is noticed in some seconds, and not in half a minute.
    config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    cluster = Cluster(
        True, head_node_args={"num_cpus": 0, "include_dashboard": False, "_system_config": config, **node}
    )
    try:
        local = LocalCluster(cluster, node)
        for count in cpus:
            local.add_node(count)
        ray.init(cluster.address, _node_ip_address="127.0.0.1", logging_level="ERROR")
        yield local
    finally:
        ray.shutdown()
        cluster.shutdown()


def _main(arguments: list[str]) -> int:
    if arguments[0] != "--inside":
        user = ["--map-root-user"] if os.geteuid() else []
        os.execvp("unshare", ["unshare", "--net", *user, *ISOLATED, "--inside", *arguments])
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:  # short, for Ray's sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # with which it doesn't ask about the cloud
        return subprocess.call(
            [sys.executable, *arguments[1:]], env={**os.environ, **_SETTINGS, "HOME": home, "RAY_TMPDIR": home}
        )


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))

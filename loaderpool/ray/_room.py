"""Saying what a cluster lacks when it doesn't start a worker."""

from collections.abc import Iterable
from typing import Any

import ray

_PATIENCE = 15.0  # seconds. On a busy node a start takes this long, with nothing wrong
_OPTIONS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}


def needs_of(options: dict[str, Any]) -> dict[str, float]:
    needs = {resource: options.get(option) for option, resource in _OPTIONS.items()} | (options.get("resources") or {})
    return {resource: amount for resource, amount in needs.items() if amount}


def listed(amounts: dict[str, float], names: Any) -> str:
    return ", ".join(f"{amounts.get(name, 0):g} {name}" for name in names)


def places(nodes: Iterable[dict[str, float]], needs: dict[str, float]) -> int:
    """How many workers fit on these nodes, or into these bundles."""
    # The small amount keeps 1 // 0.1 from being 9.
    return sum(min(int(node.get(name, 0) / need + 1e-6) for name, need in needs.items()) for node in nodes)


def explain_wait(needs: dict[str, float], workers: int, waiting: int, seconds: float) -> str:
    """The cause, if `waiting` of the workers will get no room as things are, or else ""."""
    if needs:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if (room := places(nodes, needs)) < workers:
            total = {name: sum(node.get(name, 0) for node in nodes) for name in needs}
            return (
                f"The cluster has room for {room} of {workers} workers: each needs {listed(needs, needs)} on one "
                f"node, and its {len(nodes)} nodes have {listed(total, needs)} in all. Add nodes, or lower "
                "num_workers or what RayCluster asks for."
            )
    if seconds < _PATIENCE:
        return ""
    free = ray.available_resources()
    if lacking := [name for name, need in needs.items() if free.get(name, 0) < need]:
        return (
            f"{waiting} of {workers} workers have waited {seconds:.0f} seconds for room on the cluster: each needs "
            f"{listed(needs, lacking)}, and {listed(free, lacking)} is free. Unless they are just slow to start, end "
            "other work or close other loaders, add nodes, or lower num_workers."
        )
    if seconds < 4 * _PATIENCE:
        return ""
    return (
        f"The cluster hasn't started {waiting} of {workers} workers in {seconds:.0f} seconds. `ray status` shows what "
        "they wait for: it may be one node with enough room, a label, a placement group or their runtime_env."
    )

"""Where the actors go when the training process is in a placement group, as a Tune trial or a Train worker is.

Tune has Ray put a trial's actors into the trial's group, which by default has room for the trial alone. So they go
there only if it has room for all of them, and otherwise into what no group has reserved.
"""

from typing import Any

import ray
from ray.util import get_current_placement_group, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ._room import listed, needs_of, places


class Placement:
    """Has to be made on the user's thread, since Ray knows a task's group only there."""

    def __init__(self, options: dict[str, Any], workers: int) -> None:
        self._needs, self._workers = needs_of(options), workers
        self.options, self._has_left_group = options, False
        if not self._needs or "placement_group" in options:
            return
        strategy = options.get("scheduling_strategy")
        if isinstance(strategy, PlacementGroupSchedulingStrategy) and strategy.placement_group:
            self._check_chosen(strategy.placement_group, strategy.placement_group_bundle_index)
        elif strategy is None and (group := get_current_placement_group()) is not None:
            self._has_left_group = not self._fits_in(group)
            strategy = "DEFAULT" if self._has_left_group else PlacementGroupSchedulingStrategy(group, -1, True)
            self.options = options | {"scheduling_strategy": strategy}
            self.check()

    def _check_chosen(self, group: Any, index: int) -> None:
        bundles = _spare_bundles(group) if index < 0 else group.bundle_specs[index : index + 1]
        if (room := places(bundles, self._needs)) < self._workers:
            raise RuntimeError(
                f"The placement group in RayCluster's scheduling_strategy has room for {room} of {self._workers} "
                f"workers: each needs {listed(self._needs, self._needs)} in one bundle. Add bundles, or lower "
                "num_workers."
            )

    def _fits_in(self, group: Any) -> bool:
        captures = ray.get_runtime_context().should_capture_child_tasks_in_placement_group
        if not captures or places(_spare_bundles(group), self._needs) < self._workers:
            return False
        # Another rank or loader may have those bundles for good, or the last epoch's workers may be just leaving them.
        available = ray.available_resources()
        free = {name: available.get(f"{name}_group_{group.id.hex()}", 0) for name in self._needs}
        return places([free], self._needs) >= self._workers or self._room_outside() < self._workers

    def _room_outside(self) -> int:
        nodes = {node["NodeID"]: dict(node["Resources"]) for node in ray.nodes() if node["Alive"]}
        for group in placement_group_table().values():
            if group["state"] == "CREATED":
                for index, bundle in group["bundles"].items():
                    _subtract(nodes.get(group["bundles_to_node_id"][index], {}), bundle)
        return places(nodes.values(), self._needs)

    def check(self) -> None:
        """Also while the workers wait, since Tune starts trials until they have reserved the whole cluster."""
        if self._has_left_group and (room := self._room_outside()) < self._workers:
            raise RuntimeError(
                f"This process is in a placement group, such as a Ray Tune trial's, that has no room for the loader's "
                f"workers, and outside placement groups the cluster has room for {room} of {self._workers}: each needs "
                f"{listed(self._needs, self._needs)}. Under Tune, reserve it with tune.with_resources(trainable, "
                f"tune.PlacementGroupFactory([{{'CPU': 1}}] + [{self._needs}] * {self._workers})). Or run fewer trials "
                "or ranks at once, or lower num_workers. To wait for room, as from an autoscaler, pass "
                'RayCluster(scheduling_strategy="DEFAULT").'
            )


def _spare_bundles(group: Any) -> list[dict[str, float]]:
    """Less what this process holds. Ray doesn't say in which bundle, so it is taken for the first that is enough."""
    bundles = [dict(bundle) for bundle in group.bundle_specs]
    if (current := get_current_placement_group()) is not None and current.id == group.id:
        own = ray.get_runtime_context().get_assigned_resources()
        own = {name: amount for name, amount in own.items() if any(name in bundle for bundle in bundles)}
        _subtract(next((bundle for bundle in bundles if own and places([bundle], own)), {}), own)
    return bundles


def _subtract(amounts: dict[str, float], taken: dict[str, float]) -> None:
    for name in amounts.keys() & taken.keys():
        amounts[name] -= taken[name]

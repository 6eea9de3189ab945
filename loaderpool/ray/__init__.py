"""Workers on the machines of a Ray cluster: pass `cluster=RayCluster()` to either loader."""

from loaderpool.ray._cluster import RayCluster

__all__ = ["RayCluster"]

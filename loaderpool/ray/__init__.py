"""Workers on the machines of a Ray cluster: pass `cluster=RayCluster()` to either loader.

- Each actor runs an ordinary worker process, and passes its messages on unopened. So the batches are a local worker's.
- Nothing here starts a cluster. All calls to the actors are made on one thread, never on the loop's.
"""

from loaderpool.ray._cluster import RayCluster

__all__ = ["RayCluster"]

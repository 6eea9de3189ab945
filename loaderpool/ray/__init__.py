"""Workers on the machines of a Ray cluster: pass `cluster=RayCluster()` to either loader.

- Each actor runs an ordinary worker process, and passes its messages on unopened. So the batches are a local worker's.
- Nothing here starts a cluster. While workers run, one thread makes all the calls to Ray.
"""

from loaderpool.ray._cluster import RayCluster

__all__ = ["RayCluster"]

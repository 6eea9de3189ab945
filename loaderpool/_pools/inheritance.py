"""Which of this process's open files a new worker opens again, and which connections it has to close."""

from typing import NamedTuple

from loaderpool._compat import WeakBag
from loaderpool._protocol import Role, WorkerSpec
from loaderpool._worker import Inherited, connections, descriptors, files_to_read

_SERVERS = {-1: 0}  # stands for whichever connections the fork server has


class _Inodes(NamedTuple):
    kept: set[int]
    seen: set[int]  # those of them that its dataset is seen to have


_NOTHING = _Inodes(set(), set())


class ConnectionClaim:
    """The inherited connections that one worker keeps."""

    _inodes = _NOTHING

    def let_go(self) -> None:
        """The worker has ended."""
        self._inodes = _NOTHING

    def inherit(self, spec: WorkerSpec, start_method: str, replaces: bool) -> Inherited:
        """A worker that `replaces` a dead one keeps no connection, since a reply to that one may be waiting."""
        is_lone = not replaces and (
            spec.role is Role.FEEDER or (spec.options.num_workers == 1 and spec.role is not Role.TRANSFORM)
        )
        if start_method == "forkserver":
            return Inherited(None, {} if is_lone and not self._keep(_SERVERS, set()) else None)
        if start_method != "fork":
            return Inherited([], {})
        opened = list(descriptors())
        closed = connections.connections(opened)
        if is_lone and closed:
            closed = self._keep(closed, connections.seen_in(spec.roots, closed))
        return Inherited(files_to_read(opened, spec), closed)

    def _keep(self, among: dict[int, int], seen: set[int]) -> dict[int, int]:
        """Returns those to close: the ones that another worker keeps, unless only our dataset refers to them."""
        taken = {inode for other in _claims for inode in other._inodes.kept - (seen - other._inodes.seen)}
        self._inodes = _Inodes(set(among.values()) - taken, seen)
        _claims.add(self)
        return {fd: inode for fd, inode in among.items() if inode in taken}


_claims: WeakBag[ConnectionClaim] = WeakBag()

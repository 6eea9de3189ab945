"""The format of `state_dict()`, and which states a loader accepts. docs/repeatability.md describes it."""

import json
import numbers
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loaderpool._messages import show

VERSION = 1


@dataclass(frozen=True)
class Identity:
    """What a position means nothing without."""

    mode: str  # "keyed" or "stock"
    kind: str  # "map", "stream" or "feed"
    shuffle: str  # "shuffled", "sequential" or "sampler"
    seed: int | None
    size: int | None
    sampler_size: int | None
    batch_size: int | None
    drop_last: bool
    in_order: bool
    num_workers: int
    rank: int
    world_size: int


@dataclass(frozen=True)
class State:
    identity: Identity
    epoch: int
    sampler_epoch: int | None = None
    dataset_epoch: int | None = None
    finished: bool = False
    spent: bool = False  # finished, and the sampler too: `snapshot` and `draws` are as it starts the next epoch
    next_sampler_epoch: int | None = None  # where a spent sampler left its own count
    base_seed: int | None = None
    # A map-style epoch or a Feed: all batches before `batches` are delivered, and so are those in `ahead`.
    batches: int = 0
    place: int = 0
    digest: int = 0  # of the indices in those batches, to check a sampler that is read forward
    ahead: list[list[int]] = field(default_factory=list)
    snapshot: str | None = None
    # A stream: [batches, snapshot, ended] for each worker, and whose turn is next.
    streams: list[list[Any]] = field(default_factory=list)
    turn: int = 0
    # The generators that the sampler drew from, by "step/name".
    draws: dict[str, str] = field(default_factory=dict)

    @property
    def under_way(self) -> bool:
        return not self.finished and bool(self.batches or self.ahead or any(mark[0] for mark in self.streams))

    def to_dict(self) -> dict[str, Any]:
        fields = {"version": VERSION, **vars(self.identity), **vars(self)}
        del fields["identity"]
        fields.update(
            ahead=[list(span) for span in self.ahead],
            streams=[list(mark) for mark in self.streams],
            draws=dict(self.draws),
        )
        fields["checksum"] = _checksum(fields)
        return fields


_IDENTITY_FIELDS = tuple(Identity.__dataclass_fields__)
_POSITION_FIELDS = tuple(name for name in State.__dataclass_fields__ if name != "identity")


def _checksum(fields: dict[str, Any]) -> int:
    values = [fields[name] for name in (*_IDENTITY_FIELDS, *_POSITION_FIELDS) if name != "draws"]
    total = zlib.crc32(json.dumps(values).encode())
    for name, text in sorted(fields["draws"].items()):
        total = zlib.crc32(f"{name}={text}".encode(), total)
    return total


def _clean(value: Any, depth: int = 0) -> Any:
    """Undoes what checkpoint formats do to plain data: NumPy numbers, tuples for lists, 3.0 for 3."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real) and float(value).is_integer():
        return int(value)  # type: ignore[call-overload]
    if depth < 2 and isinstance(value, list | tuple):
        return [_clean(part, depth + 1) for part in value]
    if depth < 1 and isinstance(value, Mapping):
        return {str(key): _clean(part, depth + 1) for key, part in value.items()}
    raise ValueError(f"The state is damaged: it holds {show(value)}.")


def parse(saved: Any) -> State:
    """Keys that aren't ours are ignored: Accelerate adds one."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"load_state_dict() takes the dict that state_dict() returned, not a {type(saved).__name__}.")
    if "version" not in saved:
        raise ValueError("The state has no version: it is damaged, or it isn't from a loaderpool loader.")
    if _clean(saved["version"]) != VERSION:
        raise ValueError(
            f"The state has version {show(saved['version'])}, and this loaderpool reads version {VERSION}. "
            "Upgrade loaderpool."
        )
    names = (*_IDENTITY_FIELDS, *_POSITION_FIELDS, "checksum")
    if missing := [name for name in names if name not in saved]:
        raise ValueError(f"The state is damaged: it lacks {', '.join(missing)}.")
    fields = {name: _clean(saved[name]) for name in names}
    if not isinstance(fields["draws"], dict) or fields["checksum"] != _checksum(fields):
        raise ValueError("The state is damaged or was edited: its checksum doesn't match.")
    identity = Identity(**{name: fields[name] for name in _IDENTITY_FIELDS})
    return State(identity, **{name: fields[name] for name in _POSITION_FIELDS})


def check_fit(state: State, ours: Identity, own_order: bool) -> None:
    """Raises ValueError if going on from `state` would lose or repeat samples."""
    theirs = state.identity
    names = ["mode", "kind", "size", "seed", "shuffle", "batch_size", "drop_last"]
    if state.under_way:
        if ours.kind != "map":
            names += ["rank", "world_size"]
        elif not own_order:
            names += ["world_size", *(["sampler_size"] if theirs.rank == ours.rank else [])]
        if not theirs.in_order:  # the ranks then differ in what they have delivered
            names += ["rank", "world_size"]
    for name in names:
        if getattr(theirs, name) != getattr(ours, name):
            raise ValueError(
                f"The state was saved with {name}={getattr(theirs, name)!r}, but this loader has "
                f"{name}={getattr(ours, name)!r}.{_HINTS.get(name, '')}"
            )
    if state.under_way and ours.kind == "stream" and max(theirs.num_workers, 1) != max(ours.num_workers, 1):
        raise ValueError(
            f"The state was saved with num_workers={theirs.num_workers}, but this loader has "
            f"num_workers={ours.num_workers}. A stream is split among its workers, so their number can't change."
        )
    if state.under_way and ours.kind == "feed" and state.snapshot is None:
        raise ValueError(
            "This Feed can't resume in mid-epoch: what its source returns has no state_dict() and "
            "load_state_dict(), and it can't be read a second time."
        )


_HINTS = {
    "mode": " A DataLoader is keyed if it has a seed, and stock if not.",
    "size": " The dataset's length has changed.",
    "rank": " With a stream, a Feed or in_order=False, each rank needs its own state.",
}

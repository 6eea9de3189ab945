"""What `state_dict()` returns: the fields of each version, and the step from each version to the next.

A released schema never changes. To add a field, add a version and a migration.
"""

import json
import numbers
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from loaderpool._common import Mark, Snapshot, show

from .checkpoint import Checkpoint, Identity, Position

Fields = dict[str, Any]

_V1 = (
    "mode kind shuffle seed size sampler_size batch_size drop_last in_order num_workers rank world_size epoch "
    "sampler_epoch dataset_epoch finished spent next_sampler_epoch base_seed batches place digest ahead snapshot "
    "streams turn"
)
# In the order of the checksum. Each version also has `version`, `draws` and `checksum`.
_SCHEMAS = {1: _V1.split(), 2: [*_V1.split(), "grown_to", "next_epoch", "key_digest", "snapshot_at"]}
VERSION = max(_SCHEMAS)
_WAY_OUT = "To go on without it, call set_epoch() instead of loading it."


def _from_version_1(old: Fields) -> Fields:
    """There, a snapshot is always at the position, and nothing is kept of a sampler or stream that has ended."""
    at = [old["batches"], old["place"], old["digest"], 0] if old["snapshot"] is not None else [0, 0, 0, 0]
    streams: list[Any] = [
        [batches, None, ended, 0, []] if ended or text is None else [batches, text, ended, batches, []]
        for batches, text, ended in old["streams"]
    ]
    digest = 0 if old["spent"] else old["digest"]
    return (
        old
        | {"digest": digest, "streams": streams, "snapshot_at": at}
        | {"grown_to": None, "next_epoch": None, "key_digest": 0}
    )


_MIGRATIONS: dict[int, Callable[[Fields], Fields]] = {1: _from_version_1}


def _checksum(fields: Fields, version: int) -> int:
    total = zlib.crc32(json.dumps([fields[name] for name in _SCHEMAS[version]]).encode())
    for name, text in sorted(fields["draws"].items()):
        total = zlib.crc32(f"{name}={text}".encode(), total)
    return total


def to_dict(checkpoint: Checkpoint) -> Fields:
    position, mark = checkpoint.position, checkpoint.position.mark
    everything = vars(checkpoint.identity) | vars(checkpoint) | vars(position) | mark._asdict()
    everything.update(
        spent=mark.ended,
        digest=mark.digest[0],
        key_digest=mark.digest[1],
        snapshot=mark.snapshot and mark.snapshot.text,
        snapshot_at=[*mark.snapshot_at[:2], *mark.snapshot_at[2]],
        ahead=[list(span) for span in position.ahead],
        streams=[
            [m.batches, m.snapshot and m.snapshot.text, m.ended, m.snapshot_at[0], [list(f) for f in m.failures]]
            for m in position.streams
        ],
    )
    fields = {"version": VERSION, **{name: everything[name] for name in _SCHEMAS[VERSION]}, "draws": {**position.draws}}
    return {**fields, "checksum": _checksum(fields, VERSION)}


def _to_checkpoint(f: Fields) -> Checkpoint:
    def snapshot(text: str | None) -> Snapshot | None:
        return None if text is None else Snapshot(text)

    at, digest = f["snapshot_at"], (f["digest"], f["key_digest"])
    mark = Mark(f["batches"], f["place"], digest, snapshot(f["snapshot"]), (at[0], at[1], (at[2], at[3])), f["spent"])
    streams = tuple(
        Mark(batches, 0, (0, 0), snapshot(text), (taken_at, 0, (0, 0)), ended, tuple(map(tuple, failures)))
        for batches, text, ended, taken_at, failures in f["streams"]
    )
    ahead = tuple((low, high) for low, high in f["ahead"])
    position = Position(f["finished"], mark, ahead, f["next_sampler_epoch"], streams, f["turn"], f["draws"])
    identity = Identity(**{name: f[name] for name in Identity.__annotations__})
    epochs = f["epoch"], f["sampler_epoch"], f["dataset_epoch"]
    return Checkpoint(identity, *epochs, f["base_seed"], position, f["next_epoch"])


def _clean(value: Any, depth: int = 0) -> Any:
    """Undoes what checkpoint formats do to plain data: NumPy numbers, tuples for lists, 3.0 for 3."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real) and float(value).is_integer():
        return int(value)  # type: ignore[call-overload]
    if depth < 4 and isinstance(value, list | tuple):
        return [_clean(part, depth + 1) for part in value]
    if depth < 1 and isinstance(value, Mapping):
        return {str(key): _clean(part, depth + 1) for key, part in value.items()}
    raise ValueError(f"The state is damaged: it holds {show(value)}. {_WAY_OUT}")


def from_dict(saved: Any) -> Checkpoint:
    """Keys that aren't ours are ignored: Accelerate adds one."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"load_state_dict() takes the dict that state_dict() returned, not a {type(saved).__name__}.")
    if "version" not in saved:
        raise ValueError(f"The state has no version: it is damaged, or it isn't from a loaderpool loader. {_WAY_OUT}")
    if (version := _clean(saved["version"])) not in list(_SCHEMAS):
        raise ValueError(
            f"The state has version {show(version)}, and this loaderpool reads up to version {VERSION}. "
            "Upgrade loaderpool."
        )
    names = (*_SCHEMAS[version], "draws", "checksum")
    if missing := [name for name in names if name not in saved]:
        raise ValueError(f"The state is damaged: it lacks {', '.join(missing)}. {_WAY_OUT}")
    fields = {name: _clean(saved[name]) for name in names}
    if not isinstance(fields["draws"], dict) or fields["checksum"] != _checksum(fields, version):
        raise ValueError(f"The state is damaged or was edited: its checksum doesn't match. {_WAY_OUT}")
    for step in range(version, VERSION):
        fields = _MIGRATIONS[step](fields)
    return _to_checkpoint(fields)

"""Formats 1 and 2, which had a key for each field, and their migration to marks."""

import json
import numbers
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from loaderpool._errors import show
from loaderpool._marks import Anchor, Mark, Snapshot, Start, plain

from .checkpoint import Checkpoint, Identity, Position

Fields = dict[str, Any]

WAY_OUT = "To go on without it, call set_epoch() instead of loading it."
BAD_CHECKSUM = f"The state is damaged or was edited: its checksum doesn't match. {WAY_OUT}"
_V1 = (
    "mode kind shuffle seed size sampler_size batch_size drop_last in_order num_workers rank world_size epoch "
    "sampler_epoch dataset_epoch finished spent next_sampler_epoch base_seed batches place digest ahead snapshot "
    "streams turn"
)
# In the order of the checksum. Each version also has `version`, `draws` and `checksum`.
_SCHEMAS = {1: _V1.split(), 2: [*_V1.split(), "grown_to", "next_epoch", "key_digest", "snapshot_at"]}
_WRAPPED = ".state_dict()"  # among the draws, the state of a sampler inside a wrapper


def clean(value: Any, depth: int = 0) -> Any:
    """Undoes what checkpoint formats do to plain data: NumPy numbers, tuples for lists, 3.0 for 3."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real) and float(value).is_integer():
        return int(value)  # type: ignore[call-overload]
    if depth < 4 and isinstance(value, list | tuple):
        return [clean(part, depth + 1) for part in value]
    if depth < 1 and isinstance(value, Mapping):
        return {str(key): clean(part, depth + 1) for key, part in value.items()}
    raise ValueError(f"The state is damaged: it holds {show(value)}. {WAY_OUT}")


def require_keys(saved: Mapping[str, Any], names: tuple[str, ...]) -> None:
    if missing := [name for name in names if name not in saved]:
        raise ValueError(f"The state is damaged: it lacks {', '.join(missing)}. {WAY_OUT}")


def read(saved: Mapping[str, Any], version: int) -> Checkpoint:
    names = (*_SCHEMAS[version], "checksum")
    require_keys(saved, names)
    fields = {name: clean(saved[name]) for name in names}
    fields["draws"] = clean(saved.get("draws", {}))  # torch.distributed.checkpoint drops an empty dict
    if not isinstance(fields["draws"], dict) or fields["checksum"] != _checksum(fields, version):
        raise ValueError(BAD_CHECKSUM)
    return _from_version_2(fields if version == 2 else _from_version_1(fields))


def _checksum(fields: Fields, version: int) -> int:
    total = zlib.crc32(json.dumps([fields[name] for name in _SCHEMAS[version]]).encode())
    for name, text in sorted(fields["draws"].items()):
        total = zlib.crc32(f"{name}={text}".encode(), total)
    return total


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


def _anchor(text: str | None, at: list[int], start: Start | None = None) -> Anchor:
    """A snapshot's text also had flags, beside the holders' states."""
    everything = plain.loads(text) if text else {}
    if not (states := {name: everything[name] for name in ("iterable", "iterator") if name in everything}):
        return Anchor(start=start)
    snapshot = Snapshot(plain.dumps(states))
    return Anchor(snapshot, start, at[0], at[1], (at[2], at[3]), broken_off="broken_off" in everything)


def _mark(f: Fields) -> Mark:
    def wrapped(*steps: str) -> str | None:
        keys = (key for step in steps for key in sorted(f["draws"], reverse=True) if key.startswith(step))
        return next((plain.loads(f["draws"][key]) for key in keys if key.endswith(_WRAPPED)), None)

    draws = {
        key: Snapshot(text) for key, text in f["draws"].items() if not key.startswith("now/") and _WRAPPED not in key
    }
    start = (
        Start(f["epoch"], f["sampler_epoch"], f["batch_size"], f["drop_last"], draws) if f["kind"] == "map" else None
    )
    mark, between = Mark(f["batches"], f["place"], (f["digest"], f["key_digest"]), Anchor(start=start)), [0, 0, 0, 0]
    if f["spent"]:
        anchor = _anchor(f["snapshot"] or wrapped("now/"), between, start)
        can_repeat = f["mode"] == "keyed" and any(mark.digest) and anchor.snapshot is None
        return mark.to_the_end() if can_repeat else mark._replace(anchor=anchor, ended=True)
    anchor = _anchor(f["snapshot"], f["snapshot_at"], start)
    from_start = mark._replace(anchor=_anchor(wrapped("iter/", "first/", "now/"), between, start))
    if anchor.snapshot is None:
        anchor = from_start.anchor
    elif start is not None and any(mark.digest) and "iterable" not in anchor.snapshot.value():
        anchor = anchor._replace(earlier=from_start)  # with only the iterator's state, the pass's start is known too
    mark = mark._replace(anchor=anchor).trimmed()
    return mark.to_the_end() if f["finished"] and start is not None else mark


def _from_version_2(f: Fields) -> Checkpoint:
    streams = tuple(
        Mark(batches, 0, (0, 0), _anchor(text, [0 if ended else at, 0, 0, 0]), ended, (), tuple(map(tuple, failures)))
        for batches, text, ended, at, failures in f["streams"]
    )
    now = {
        key[4:]: Snapshot(text) for key, text in f["draws"].items() if key.startswith("now/") and _WRAPPED not in key
    }
    ahead = tuple((low, high) for low, high in f["ahead"])
    position = Position(f["finished"], _mark(f), ahead, f["next_sampler_epoch"], streams, f["turn"], now)
    identity = Identity(**{name: f[name] for name in Identity.__annotations__ if name in f})
    epochs = f["epoch"], f["sampler_epoch"], f["dataset_epoch"]
    return Checkpoint(identity, *epochs, f["base_seed"], position, f["next_epoch"])


def one_batch_back(saved: Checkpoint) -> Checkpoint | None:
    """These formats came from an unsized loader one batch after Lightning's loop. None if that can't be undone."""
    position, marks = saved.position, list(saved.position.streams)
    if not marks or marks[last := (position.turn - 1) % len(marks)].anchor.snapshot is not None:
        return None
    marks[last] = Mark(marks[last].batches - 1, failures=marks[last].failures)
    return replace(saved, position=replace(position, finished=False, streams=tuple(marks), turn=last))

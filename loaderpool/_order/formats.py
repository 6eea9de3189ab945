"""What `state_dict()` returns: a Checkpoint as JSON text, with a checksum.

A released format never changes. To change a field of a Checkpoint or a Mark, add a version and a migration.

torch.distributed.checkpoint loads only the keys that a new loader's state has, and keeps one copy of each for all
ranks. So the keys never depend on the position, and in a process group the text is also under a key of the rank's own.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from loaderpool._compat import framework
from loaderpool._errors import show
from loaderpool._marks import Anchor, Check, Draws, Mark, Snapshot, Start

from . import old_formats
from .checkpoint import Checkpoint, Identity, Position
from .old_formats import BAD_CHECKSUM, WAY_OUT, clean, require_keys

VERSION = 3


def _lower(value: Any) -> Any:
    return value.text if isinstance(value, Snapshot) else vars(value)


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_lower, check_circular=False)


def _with_checksum(body: str) -> str:
    return f"[{zlib.crc32(body.encode(errors='replace'))},{body}]"


def to_dict(checkpoint: Checkpoint) -> dict[str, Any]:
    text, (rank, ranks) = _with_checksum(_ENCODER.encode(checkpoint)), framework().rank_and_count()
    return {"version": VERSION, "ranks": ranks, "state": text} | ({f"rank {rank}": text} if ranks > 1 else {})


def _draws(texts: dict[str, str]) -> Draws:
    return {name: Snapshot(text) for name, text in texts.items()}


def _mark(fields: list[Any]) -> Mark:
    batches, place, digest, anchor, ended, checks, failures = fields
    checks = tuple(Check(number, items, _draws(before), after) for number, items, before, after in checks)
    return Mark(batches, place, tuple(digest), _anchor(anchor), ended, checks, tuple(map(tuple, failures)))


def _anchor(fields: list[Any]) -> Anchor:
    text, start, batches, place, digest, earlier, drew, broken_off = fields
    start = start and Start(*start[:4], _draws(start[4]))  # type: ignore[call-arg]
    return Anchor(
        text and Snapshot(text), start, batches, place, tuple(digest), earlier and _mark(earlier), drew, broken_off
    )


def _checkpoint(fields: dict[str, Any]) -> Checkpoint:
    position = fields["position"]
    position["ahead"], position["generators"] = tuple(map(tuple, position["ahead"])), _draws(position["generators"])
    position["mark"], position["streams"] = _mark(position["mark"]), tuple(map(_mark, position["streams"]))
    position["dealt"] = position.get("dealt") and tuple(position["dealt"])
    fields["identity"], fields["position"] = Identity(**fields["identity"]), Position(**position)
    return Checkpoint(**fields)


def from_dict(saved: Any) -> Checkpoint:
    """Keys that aren't ours are ignored: Accelerate adds one."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"load_state_dict() takes the dict that state_dict() returned, not a {type(saved).__name__}.")
    if "version" not in saved:
        raise ValueError(f"The state has no version: it is damaged, or it isn't from a loaderpool loader. {WAY_OUT}")
    if (version := clean(saved["version"])) in (1, 2):
        return old_formats.read(saved, version)
    if version != VERSION:
        raise ValueError(
            f"The state has version {show(version)}, and this loaderpool reads up to version {VERSION}. "
            "Upgrade loaderpool."
        )
    require_keys(saved, ("ranks", "state"))
    # On a rank that the saved run didn't have, a partial load leaves the rank's own key as the new loader gave it.
    rank, ranks = framework().rank_and_count()[0], clean(saved["ranks"])
    has_own = isinstance(ranks, int) and ranks > max(rank, 1) and f"rank {rank}" in saved
    text = clean(saved[f"rank {rank}" if has_own else "state"])
    if not isinstance(text, str) or _with_checksum(text.partition(",")[2][:-1]) != text:
        raise ValueError(BAD_CHECKSUM)
    return _checkpoint(json.loads(text)[1])

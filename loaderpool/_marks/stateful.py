"""What a sampler or a stream says of itself: its own state, by torchdata's protocol, and its epoch."""

from typing import Any

from loaderpool._compat import Known


def has_state(value: Any) -> bool:
    methods = callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
    return methods and not _has_shuffle_buffer(value)


def carries_state(stream: Any) -> bool:
    """From one pass to the next. A Hugging Face stream starts over in each."""
    return has_state(stream) and not Known.STREAM.includes(stream)


def epoch_of(target: Any) -> int | None:
    epoch: Any = getattr(target, "epoch", None)
    return int(epoch) if hasattr(epoch, "__index__") else None


def tell_epoch(target: Any, epoch: int) -> None:
    if callable(getattr(target, "set_epoch", None)):
        target.set_epoch(epoch)


def _has_shuffle_buffer(value: Any, depth: int = 0) -> bool:
    """A Hugging Face stream's state leaves that buffer out, and in a worker may not load. Reading forward is exact."""
    if not (Known.STREAM.includes(value) or Known.STREAM_PART.includes(value)) or depth > 64:
        return False
    parts = [getattr(value, name, None) for name in ("_ex_iterable", "ex_iterable")]
    parts += getattr(value, "ex_iterables", ())
    return Known.SHUFFLE_BUFFER.includes(value) or any(_has_shuffle_buffer(part, depth + 1) for part in parts)

"""`fuse`, which imports Pillow only when it is called."""

from collections.abc import Callable
from typing import Any


def fuse(transform: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a torchvision transform faster, with exactly the same results. Workers do that by themselves.

    Args:
        transform: A step or a `Compose`, from v1 or v2. Steps that can't be fused run as they are.

    Returns:
        A picklable callable, whose `repr` has the fused steps in brackets. It takes a PIL image, or an image file's
        path or bytes, which it reads as `ImageFolder` would. Give it the path or the bytes if you can: then only the
        cropped part of a JPEG is decoded. An open file is read from its start, and stays open. The callable has the
        original's attributes, and works on several threads.
    """
    if not callable(transform):
        raise TypeError(
            f"fuse takes a transform, but got a {type(transform).__name__}. Put a list of steps in Compose."
        )
    from ._images.fused import checked

    return checked(transform)

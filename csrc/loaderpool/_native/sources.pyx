"""Some Python files are compiled, and Python imports the compiled form. This keeps that from hiding an edit."""

import os
from zlib import crc32

cdef extern from *:
    const char *LP_COMPILED  # from setup.py: each file's path and checksum


def check(str root):
    """`root` is the folder that has the package."""
    for path, checksum in (entry.split("=") for entry in LP_COMPILED.decode().split(",")):
        try:
            with open(os.path.join(root, path), "rb") as file:
                is_stale = crc32(file.read()) != int(checksum)
        except OSError:  # a bundle may leave the sources out
            continue
        if is_stale:
            raise ImportError(f"{path} has changed since it was compiled. Build again, with `pip install -e .`")

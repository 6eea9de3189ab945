"""Builds the native core, on Linux only. LOADERPOOL_SANITIZE=1 adds AddressSanitizer and UBSan."""

import copy
import os
import sys
import zlib
from glob import glob
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext

# Each extension, with the C files that it calls.
MODULES = {
    "best_fit": [],
    "board": [],
    "channel": ["fdpass"],
    "chunks": [],
    "descriptor": ["fdpass", "process", "slab"],
    "handlers": [],
    "indices": [],
    "inline": [],
    "keys": ["keys"],
    "leaves": ["copy"],
    "ledger": [],
    "link": [],
    "locked": ["pinned"],
    "mailbox": [],
    "memory": ["slab"],
    "messages": [],
    "mixing": ["keys"],
    "outline": [],
    "pictures": ["colour", "copy", "jpeg", "pixels", "pixels_avx2", "resample", "resample_avx2"],
    "pieces": ["convert"],
    "poller": [],
    "process": ["process", "signals"],
    "rows": ["convert", "copy", "gather"],
    "runner": [],
    "scheduler": [],
    "sources": [],
    "spans": ["copy"],
    "stack": ["copy"],
    "tables": ["copy"],
    "tasks": [],
    "totals": [],
    "tripwire": [],
    "unshare": ["copy"],
    "watches": ["copy"],
}
# Python files that are compiled too, each with the types in a .pxd beside it, if there is one.
COMPILED = Path("csrc/compiled.txt").read_text().split()


def extensions() -> list[Extension]:
    import numpy
    from Cython.Build import cythonize

    flags = ["-O2", "-g0", "-std=gnu11", "-ffp-contract=off"]
    sanitizers = []
    if os.environ.get("LOADERPOOL_SANITIZE") == "1":
        sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        flags += ["-O1", "-g", "-fno-wrapv", "-fno-omit-frame-pointer"]
    sources = {
        f"loaderpool._native.{name}": [f"csrc/loaderpool/_native/{name}.pyx", *(f"csrc/{file}.c" for file in c_files)]
        for name, c_files in MODULES.items()
    } | {path.removesuffix(".py").replace("/", "."): [path] for path in COMPILED}
    checksums = ",".join(f"{path}={zlib.crc32(Path(path).read_bytes())}" for path in COMPILED)
    macros = [("_GNU_SOURCE", "1"), ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"), ("LP_COMPILED", f'"{checksums}"')]
    modules = [
        Extension(
            name,
            files,
            include_dirs=["csrc", numpy.get_include()],
            depends=glob("csrc/*.h") + COMPILED * name.endswith(".sources"),
            define_macros=macros,
            extra_compile_args=flags + sanitizers,
            extra_link_args=["-pthread", "-ldl", *sanitizers],
        )
        for name, files in sources.items()
    ]
    directives = {"language_level": 3, "annotation_typing": False}  # annotations are for mypy
    return cythonize(modules, include_path=["csrc", "."], build_dir="build/cython", compiler_directives=directives)


class ParallelBuild(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or min(len(os.sched_getaffinity(0)), 8)

    def build_extension(self, extension: Extension) -> None:
        """Extensions share C files, and one would link an object file that another is still writing."""
        alone = copy.copy(self)
        alone.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(alone, extension)


class ForThisSystemOnly(Distribution):
    def has_ext_modules(self) -> bool:
        """A wheel for "any" system would also be installed on Linux, which needs the extensions."""
        return True


if sys.platform == "linux":
    setup(ext_modules=extensions(), cmdclass={"build_ext": ParallelBuild})
else:
    setup(distclass=ForThisSystemOnly)

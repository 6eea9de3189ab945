"""Builds the native core. LOADERPOOL_SANITIZE=1 adds AddressSanitizer and UBSan."""

import os
import sys

if sys.platform != "linux":
    sys.exit(f"loaderpool supports only Linux (it needs memfd and SCM_RIGHTS); {sys.platform} is unsupported.")

from glob import glob

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# Each extension, with the C files that it calls.
MODULES = {
    "board": [],
    "channel": ["fdpass"],
    "descriptor": ["fdpass", "process", "slab"],
    "keys": ["keys"],
    "leaves": ["copy"],
    "locked": ["pinned"],
    "memory": ["slab"],
    "process": ["process", "signals"],
    "spans": ["copy"],
    "stack": ["copy"],
}

flags = ["-O2", "-g0", "-std=gnu11"]
sanitizers = []
if os.environ.get("LOADERPOOL_SANITIZE") == "1":
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags += ["-O1", "-g", "-fno-wrapv", "-fno-omit-frame-pointer"]

extensions = [
    Extension(
        f"loaderpool._native.{name}",
        [f"csrc/loaderpool/_native/{name}.pyx", *(f"csrc/{file}.c" for file in c_files)],
        include_dirs=["csrc", numpy.get_include()],
        depends=glob("csrc/*.h"),
        define_macros=[("_GNU_SOURCE", "1"), ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=flags + sanitizers,
        extra_link_args=["-pthread", *sanitizers],
    )
    for name, c_files in MODULES.items()
]

setup(
    ext_modules=cythonize(
        extensions, include_path=["csrc"], build_dir="build/cython", compiler_directives={"language_level": 3}
    )
)

"""What we rely on in CPython, Linux, launchers and other libraries.

- Only `load_framework` imports an optional library. Classes are looked up once the program has imported theirs.
- The core reaches torch only through `framework()`, which has an answer for a program without torch too.
"""

from . import cpus, cpython
from .cpus import automatic_workers
from .frameworks import (
    Access,
    Framework,
    Generator,
    Parts,
    Shortcut,
    Stacking,
    TableOf,
    framework,
    load_framework,
    provide_framework,
)
from .imports import import_watch, watch_import
from .launchers import LAUNCHERS, SRUN
from .libraries import FLAGS, KEEP_DRAWS, Known, blocks_of_frame, package_of, parts_of_frame
from .mappings import SharedMappings
from .sample_files import file_noted, note_file
from .unpatched import Originals, Watch, hook, is_defined_as, is_from_package, is_unpatched, resolve, unhooked
from .weak import WeakBag

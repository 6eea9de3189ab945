"""The words that the training process and its workers share: options, tasks, seeds and errors."""

from loaderpool._native.tasks import Reply, Task

from . import cpus, cpython, digest, errors, frameworks, generators, plain, stateful, tree, wording, worker_info
from .as_sent import AsSent, forget_what_was_sent, note_writes
from .checks import flag, whole_number
from .cursor import Cursor
from .errors import (
    WarnOnce,
    WorkerDiedError,
    WorkerTimeoutError,
    add_note,
    from_signal_handler,
    ignoring,
    log_warning,
    raise_if_from_handler,
    warn,
)
from .explorer import Explorer, Kind, Place, entries, find, is_special, package_of
from .fingerprint import fingerprint, is_plain
from .frameworks import (
    Access,
    Framework,
    Generator,
    Parts,
    Shortcut,
    Stacking,
    Substitute,
    TableOf,
    framework,
    load_framework,
)
from .generators import rng
from .launchers import LAUNCHERS, SRUN
from .libraries import FLAGS, KEEP_DRAWS, Known
from .mappings import SharedMappings
from .marks import Anchor, Check, Draws, Mark, Snapshot, Start
from .options import Options
from .owned_generators import OwnedGenerators, as_generator, digest_of_state
from .phases import Phase
from .sample_files import file_noted, note_file
from .seeds import SHUFFLE, KeyedSeeds, Seeder, Seeds
from .tasks import Anew, Difference, EpochStart, Legacy, Notes, Outcome, Role, Unasked, Verdict, WorkerSpec, discard
from .walk import variables_of
from .watched import ABSENT, UNKNOWN, Change
from .weak import WeakBag
from .wording import show
from .worker_info import get_worker_info

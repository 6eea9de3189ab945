"""The words that the training process and its workers share: options, tasks, seeds and errors."""

from loaderpool._native.tasks import Reply, Task

from . import cpus, cpython, digest, errors, frameworks, generators, plain, stateful, tree, wording, worker_info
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
from .frameworks import Access, Framework, Parts, Shortcut, Stacking, Substitute, TableOf, framework, load_framework
from .generators import rng
from .launchers import LAUNCHERS, SRUN
from .libraries import Known
from .marks import Anchor, Check, Draws, Mark, Snapshot, Start
from .options import Options
from .owned_generators import OwnedGenerators
from .phases import Phase
from .sample_files import file_noted, note_file
from .seeds import SHUFFLE, KeyedSeeds, Seeder, Seeds
from .stale import WorkersCopy
from .tasks import Anew, EpochStart, Notes, Outcome, Role, WorkerSpec, discard
from .walk import variables_of
from .weak import WeakBag
from .wording import show
from .worker_info import get_worker_info

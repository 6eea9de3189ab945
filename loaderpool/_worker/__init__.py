"""What runs in a worker: the fetchers, and a worker process's loop. Without workers, the loop runs the fetchers."""

from . import connections
from .fetcher import Fetcher
from .handover import OUTSIDE_SIGNALS, STACK_SIGNAL, BlockingName, Handover, Inherited, after_fork, forking
from .main import main
from .open_files import descriptors, files_to_read
from .parcel import Parcel, StoredSpec, store
from .roles import make_fetcher
from .same_memory import TensorCopies
from .stream import StreamEnded

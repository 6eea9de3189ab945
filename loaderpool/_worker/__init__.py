"""What runs in a worker: the fetchers, and a worker process's loop. Without workers, the loop runs the fetchers."""

from . import frames
from .fetcher import Fetcher
from .handover import OUTSIDE_SIGNALS, STACK_SIGNAL, BlockingName, Handover, after_fork, forking
from .main import main
from .open_files import read_only_files
from .parcel import Parcel, StoredSpec, store
from .roles import make_fetcher
from .stream import StreamEnded

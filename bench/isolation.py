"""Each measurement gets a process of its own, so that none inherits another's memory or threads."""

import multiprocessing
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def _with_fork(function: Callable[..., Any], *arguments: Any) -> Any:
    multiprocessing.set_start_method("fork", force=True)
    warnings.filterwarnings("ignore", "This DataLoader will create|.*set_vital")
    return function(*arguments)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_fork, function, *arguments).result()

"""Starting two ranks on loopback, and running the code in the docs."""

import multiprocessing.util
import os
import re
import socket
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )


LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "shm,tcp",
    "FI_TCP_IFACE": "lo",
}


def end_rank():
    """A rank calls this last, and leaves without ending Python.

    Gloo's threads free a collective's tensors after it has returned, and need the GIL. If Python ends first, torch
    aborts, whatever the loader; torch 2.6 may instead hang in `destroy_process_group`. No call waits for those threads.
    """
    sys.modules["torch"].distributed.barrier()
    multiprocessing.util._exit_function()  # which ends the loaders' workers, as at any exit
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def snippets(page, heading=None):
    """The Python blocks of a page, or of one of its sections."""
    text = (ROOT / page).read_text()
    if heading:
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    blocks = re.findall(r"```python\n(.*?)```", text, re.S)
    assert blocks
    return blocks

import os
import sys
import textwrap
from pathlib import Path

import pytest
from launching import LOOPBACK, torchrun


@pytest.fixture
def run_ranks(run):
    """Runs a program on one or two ranks. It has to print "passed" on each, since a launcher may hide a failure."""

    def run_ranks(source, ranks=1):
        here = Path(__file__).parent
        search = os.pathsep.join(filter(None, [str(here), str(here.parent), os.environ.get("PYTHONPATH")]))
        env = {**LOOPBACK, "PYTHONPATH": search, "ACCELERATE_USE_CPU": "1", "JAX_PLATFORMS": "cpu"}
        env |= {"NO_ALBUMENTATIONS_UPDATE": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        if ranks == 2:
            source = textwrap.dedent(source) + "\nfrom launching import end_rank\nend_rank()\n"
        output = run(source, launcher=torchrun() if ranks == 2 else (sys.executable,), env=env, quiet=False)
        assert output.count("passed") == ranks

    return run_ranks

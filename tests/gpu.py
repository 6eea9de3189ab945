"""What the tests that need a CUDA device share."""

import pytest

# pytest evaluates the condition in the test's own module, which must import torch.
needs_gpu = pytest.mark.skipif("not torch.cuda.device_count()", reason="needs a CUDA device")

GPU_HEAD = """
import torch
from loaderpool.torch import DataLoader
from support import Made, image
"""

"""torch's DataLoader on loaderpool's engine, and ways to get that engine under other libraries' loaders.

- Without `seed`, the draws are torch's, in torch's order.
- Only this package imports torch. Where it wraps a framework's function, other loaders pass through unchanged.
"""

import sys

import torch  # first, since `python -m loaderpool` imports the modules below as soon as this is done

__all__ = ["DataLoader", "TrainerMixin", "adopt", "fuse", "install", "prepare", "skip_first_batches", "uninstall"]

if sys.platform == "linux":
    from loaderpool._engine import joiners as _joiners
    from loaderpool.torch import _accelerate, _fabric, _lightning
    from loaderpool.torch._accelerate import prepare, skip_first_batches
    from loaderpool.torch._adopt import adopt
    from loaderpool.torch._fuse import fuse
    from loaderpool.torch._install import install, uninstall
    from loaderpool.torch._loader import DataLoader
    from loaderpool.torch._trainer import TrainerMixin

    _joiners.extend([_accelerate.join, _fabric.join, _lightning.join])
else:
    from loaderpool import _fallback

    globals().update(_fallback.stand_ins(__name__, __all__))
    DataLoader = _fallback.torchs_loader(torch.utils.data.DataLoader)

del sys

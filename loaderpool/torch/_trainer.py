"""transformers' Trainer, which builds its own loaders and has Accelerate prepare them."""

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from ._accelerate import adopt_base, gather_around_skips, skip_first_batches
from ._adopted import is_ours


class TrainerMixin:
    """Puts loaderpool's workers under every loader of a `transformers.Trainer`. List it before `Trainer`:

        class Trainer(TrainerMixin, transformers.Trainer):
            loaderpool_options = {"max_restarts": 2}

    Attributes:
        loaderpool_options: The options that `DataLoader` adds to torch's, for those loaders. It may be left out.
    """

    __module__ = "loaderpool.torch"

    gather_function: Any  # Trainer's

    loaderpool_options: Mapping[str, Any] = MappingProxyType({})
    """DataLoader's own options for those loaders, such as `{"seed": 0, "max_skips": 10}`."""

    def get_train_dataloader(self) -> Any:
        """Trainer's training loader, with loaderpool's workers and `loaderpool_options`."""
        return self._loaderpool_adopt(super().get_train_dataloader())  # type: ignore[misc]

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer's evaluation loader, with loaderpool's workers and `loaderpool_options`."""
        return self._loaderpool_adopt(super().get_eval_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer's test loader, with loaderpool's workers and `loaderpool_options`."""
        return self._loaderpool_adopt(super().get_test_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """`dataloader` without its first `num_batches`, still with loaderpool's workers."""
        if is_ours(dataloader):
            return skip_first_batches(dataloader, num_batches)
        return self._loaderpool_adopt(super().get_resumed_dataloader(dataloader, num_batches))  # type: ignore[misc]

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer's loop over `dataloader`, whose metrics leave out just the samples that `max_skips` did."""
        theirs: Any = self.gather_function
        as_objects = getattr(theirs, "keywords", {}).get("use_gather_object", False)
        self.gather_function = ours = functools.partial(gather_around_skips, theirs, dataloader, as_objects=as_objects)
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[misc]
        finally:
            if self.gather_function is ours:
                self.gather_function = theirs

    def _loaderpool_adopt(self, prepared: Any) -> Any:
        if is_ours(prepared):  # Trainer hands back the same evaluation loader when its workers are persistent
            return prepared
        return adopt_base(prepared, getattr(prepared, "base_dataloader", None), self.loaderpool_options)

"""All that happens around a fork, ours or anyone's, in order."""

import os

from loaderpool._batch import forget_slabs
from loaderpool._changes import forget_watches, note_writes
from loaderpool._native.process import hold_interrupt, release_interrupt
from loaderpool._pools import forget_pools
from loaderpool._worker import after_fork

from .stages import forget_stages, pause_stages, resume_stages

# Python runs the `before` hooks last to first, and the others first to last. So the order is:
#   before:     hold Ctrl-C, which a hook would lose; wait until no stage holds a library's lock; note written pages
#   the parent: let the stages go on; release Ctrl-C
#   the child:  close our descriptors; forget the parent's pools, slabs, stages and watches
os.register_at_fork(before=note_writes)
os.register_at_fork(before=pause_stages, after_in_parent=resume_stages)
os.register_at_fork(before=hold_interrupt, after_in_parent=release_interrupt)  # native, so no handler runs before it
for _hook in after_fork, forget_pools, forget_slabs, forget_stages, forget_watches:
    os.register_at_fork(after_in_child=_hook)

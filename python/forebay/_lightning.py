"""Mends two ways in which Lightning resumes any stateful loader at the wrong place.

Lightning has no hook for a loader, so this finds its loop on the stack. With another Lightning
than it expects, it does nothing.
"""

from types import FrameType


def settle(caller: FrameType | None, epoch: int) -> int:
    """The epoch to read, when `caller` has announced `epoch` to the sampler."""
    if not (caller and caller.f_back and caller.f_code.co_name == "_set_sampler_epoch"):
        return epoch
    loop = caller.f_back.f_locals.get("self")
    if loop is None or not hasattr(loop, "_load_combined_loader_states"):
        return epoch
    # `estimated_stepping_batches` starts the loaders before the checkpoint is read.
    if loop.restarting and getattr(loop, "_combined_loader_states_to_load", None):
        loop._load_combined_loader_states()
        iter(loop._data_fetcher)
    # Under `max_steps`, a run resumed at an epoch's end announces every epoch one too high.
    return int(loop.trainer.current_epoch)

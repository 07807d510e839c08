"""What a loader has to know of Lightning, which has no hook for it, so this looks on the stack.

Private names are used only in `is_prefetching` and `_load_pending_states`. Lightning is never
imported here: if it is calling, it is loaded.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from itertools import takewhile
from types import FrameType
from typing import TYPE_CHECKING, Any

from forebay._frameworks import callers, check_version, package_of, warn_once

if TYPE_CHECKING:
    from forebay._readers import Reader

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
RESUME_HOOKS = (
    "restarting",
    "_combined_loader_states_to_load",
    "_load_combined_loader_states",
    "_data_fetcher",
)


def is_prefetching() -> bool:
    """Whether Lightning is asking for a first batch in order to stay one ahead of training.

    It does so when it does not know the epoch's length, to see the end coming.
    """
    names = [frame.f_code.co_qualname for frame in _calling_frames()]
    return "_PrefetchDataFetcher.__iter__" in names


def correct_epoch(announced: int, reader: Reader) -> int:
    """The epoch to read when the caller has announced one. It differs only in a resumed `fit`."""
    trainer = _find_instance(_calling_frames(), "Trainer")
    if trainer is None or not trainer.training:
        return announced
    _load_pending_states(trainer)
    # Under `max_steps`, a run resumed at an epoch's end announces every epoch one too high.
    epoch = int(trainer.current_epoch)
    if getattr(trainer.fit_loop, "restarting", False) and reader.epoch() > epoch:
        warn_once(
            f"Lightning resumes in epoch {epoch}, so a loader's saved position in epoch "
            f"{reader.epoch()} is lost, as when it cycles beside a longer loader; give the "
            "loaders one length, with repeat() and take(steps)"
        )
    return epoch


def local_world_size() -> int | None:
    """The processes that Lightning's own launcher has started on this host, if it has.

    Each has `LOCAL_RANK`, also the first, which started the others. None has `LOCAL_WORLD_SIZE`.
    """
    if "LOCAL_RANK" not in os.environ or "LOCAL_WORLD_SIZE" in os.environ:
        return None
    launcher = _find_instance(callers(), "Trainer", "Fabric")
    if launcher is None:
        return None
    return len(getattr(launcher.strategy, "parallel_devices", None) or ()) or None


def _load_pending_states(trainer: Any) -> None:
    """Lightning forgets the loaders' states if they start before the checkpoint is read.

    Asking for `estimated_stepping_batches`, as learning rate schedules do, starts them so early.
    """
    loop = trainer.fit_loop
    missing = [name for name in RESUME_HOOKS if not hasattr(loop, name)]
    if missing:
        if trainer.ckpt_path is not None:
            warn_once(
                f"this Lightning's fit loop has no {missing[0]}, so the loader may not resume "
                f"where {trainer.ckpt_path} left off; save loader.state_dict() in "
                "on_save_checkpoint, and call loader.load_state_dict in train_dataloader"
            )
    elif loop.restarting and loop._combined_loader_states_to_load:
        loop._load_combined_loader_states()
        iter(loop._data_fetcher)


def _calling_frames() -> list[FrameType]:
    """The frames of Lightning's that led straight to this call. It checks their version."""
    frames = list(takewhile(lambda frame: package_of(frame) in PACKAGES, callers()))
    if frames:
        package = sys.modules[package_of(frames[0])]
        check_version("Lightning", getattr(package, "__version__", "of no known version"))
    return frames


def _find_instance(frames: Iterable[FrameType], *class_names: str) -> Any:
    """The innermost local variable that is one of Lightning's `class_names`, or None."""
    modules = [sys.modules[package] for package in PACKAGES if package in sys.modules]
    found = [getattr(module, name, None) for module in modules for name in class_names]
    classes = tuple(value for value in found if isinstance(value, type))
    if not classes:
        return None
    for frame in frames:
        for value in list(frame.f_locals.values()):
            if issubclass(type(value), classes):  # `isinstance` would wake lazy proxies
                return value
    return None

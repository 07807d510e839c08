"""Keeps the Trainer's count of epochs and steps in line with the loader's position.

The Trainer works out where it resumes from its step number, which is wrong once the rank count, the
batch size or the epoch's length has changed. Here the loader's state says where, and the Trainer's
counts follow from that.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from forebay._errors import StateError
from forebay._loader import Loader


class Progress:
    """One call of `train`. A step is the optimizer's, of `accumulation` batches."""

    def __init__(self, loader: Loader, accumulation: int) -> None:
        self._loader = loader
        self._accumulation = accumulation
        self._fetched_step: int | None = None
        self._state_before_fetch: dict[str, Any] = {}
        self.resumed_step: int | None = None

    def note_fetch(self, step: int) -> None:
        """Call before a step's batches are fetched, which happens before any is trained on."""
        self._fetched_step = step
        self._state_before_fetch = self._loader.state_dict()

    def save(self, checkpoint: Path, step: int, *, is_main: bool) -> None:
        """Write the position after `step` finished steps."""
        if not is_main and self._is_state_shared():
            return
        # A checkpoint on SIGTERM may come in the middle of a step, which is then taken again.
        is_mid_step = step == self._fetched_step
        state = self._state_before_fetch if is_mid_step else self._loader.state_dict()
        checkpoint.mkdir(parents=True, exist_ok=True)
        self._state_file(checkpoint).write_text(json.dumps(state))

    def resume(self, checkpoint: Path) -> None:
        """Seek to the checkpoint's position, or to the next epoch if that one was finished."""
        path = self._state_file(checkpoint)
        remedy = "to keep the weights but read the data from an epoch's start, set ignore_data_skip"
        try:
            self._loader.load_state_dict(json.loads(path.read_text()))
        except FileNotFoundError:
            raise StateError(
                f"{checkpoint} has no {path.name}, so the position in the data is unknown; {remedy}"
            ) from None
        except (StateError, ValueError) as error:
            raise StateError(f"cannot resume from {path}: {error}; {remedy}") from None
        if self._loader.remaining == 0:
            self._loader.set_epoch(self._loader.epoch + 1)
        trainer_state = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME))
        self.resumed_step = trainer_state.global_step

    def extra_steps(self) -> int:
        """How many more steps the resumed run has taken than today's settings need to get here."""
        remaining = self._loader.remaining
        if self.resumed_step is None or remaining is None:
            return 0
        to_epoch_end = (self._loader.epoch + 1) * self.steps_for(len(self._loader))
        return self.resumed_step - (to_epoch_end - self.steps_for(remaining))

    def batches_done(self) -> int:
        """Those of the resumed epoch, rounded to whole steps so that the next step is whole too."""
        assert self.resumed_step is not None
        remaining = self._loader.remaining
        if remaining is None:
            return self.resumed_step * self._accumulation
        return self.steps_for(len(self._loader) - remaining) * self._accumulation

    def steps_for(self, batches: int) -> int:
        return math.ceil(batches / self._accumulation)

    def _is_state_shared(self) -> bool:
        return self._loader._handle.settings.deterministic

    def _state_file(self, checkpoint: Path) -> Path:
        rank = "" if self._is_state_shared() else f"_{self._loader.rank}"
        return checkpoint / f"forebay_state{rank}.json"

"""Makes the Trainer's evaluation loop count each record once.

That loop expects full batches on all ranks, and has Accelerate cut off the repeated records at the
end. A loader repeats none, so its batches may be short, and differ between ranks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply

from forebay._frameworks import replaced
from forebay._hf_batches import Batches, Inputs


class Evaluation:
    """One pass over `batches`. Each group of `replicas` neighbouring processes gets the same."""

    # Accelerate reads these two from its active data loader.
    end_of_dataloader = False
    remainder = -1

    def __init__(self, trainer: Any, batches: Batches, replicas: int) -> None:
        self._trainer = trainer
        self._batches = batches
        self._replicas = replicas
        self._predict: Callable[..., Any] = trainer.prediction_step
        self._records_by_step: list[int] = []
        self._loss_sum = 0.0
        self._loss_weight = 0.0

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Takes over the parts of the loop that depend on the size of a batch."""
        trainer = self._trainer
        with ExitStack() as stack:
            stack.enter_context(replaced(trainer, "prediction_step", self._prediction_step))
            stack.enter_context(replaced(trainer, "gather_function", self._gather))
            # Each rank's loss is then the mean of its own batch, which `corrected` weighs.
            stack.enter_context(replaced(trainer.args, "average_tokens_across_devices", False))
            trainer.accelerator.gradient_state._add_dataloader(self)
            stack.callback(trainer.accelerator.gradient_state._remove_dataloader, self)
            yield

    def corrected(self, output: Any, loss_name: str) -> Any:
        """The loop's output, with the records and the mean loss of all ranks."""
        own = (sum(self._records_by_step), self._loss_sum, self._loss_weight)
        by_rank = gather_object([own])[:: self._replicas]
        records, loss_sum, loss_weight = map(sum, zip(*by_rank, strict=True))
        if loss_name in output.metrics:
            output.metrics[loss_name] = loss_sum / loss_weight if loss_weight else math.nan
        return output._replace(num_samples=records)

    def _prediction_step(self, model: Any, inputs: Inputs, *args: Any, **kwargs: Any) -> Any:
        assert inputs.records is not None
        self._records_by_step.append(inputs.records)
        self.end_of_dataloader = len(self._records_by_step) == len(self._batches)
        labels = self._trainer._get_num_items_in_batch([dict(inputs)], self._trainer.args.device)
        outputs = self._predict(model, inputs, *args, **kwargs)
        loss = outputs[0]
        if loss is not None and not inputs.is_stand_in:
            weight = inputs.records if labels is None else torch.as_tensor(labels).sum().item()
            self._add_loss(loss.item(), weight)
        return outputs

    def _add_loss(self, loss: float, weight: float) -> None:
        is_filtered = self._trainer.args.logging_nan_inf_filter and not math.isfinite(loss)
        if weight and not is_filtered:
            self._loss_sum += loss * weight
            self._loss_weight += weight

    def _gather(self, data: Any) -> Any:
        data = recursively_apply(self._real_rows, data)
        if self._trainer.args.eval_use_gather_object:
            return gather_object(data)
        return recursively_apply(self._gather_rows, data)

    def _real_rows(self, tensor: Any) -> Any:
        tensor = torch.atleast_1d(tensor)
        records = self._records_by_step[-1]
        # The loop repeats the loss for a full batch. Other outputs have the model's own size.
        is_padded = records == 0 or len(tensor) == self._batches.batch_size
        return tensor[:records] if is_padded else tensor

    def _gather_rows(self, tensor: Any) -> Any:
        accelerator = self._trainer.accelerator
        if accelerator.num_processes == 1:
            return tensor
        counts = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = tensor.new_zeros((max(*counts, 1), *tensor.shape[1:]))
        padded[: len(tensor)] = tensor
        by_process = accelerator.gather(padded).split(len(padded))
        real = [rows[:count] for rows, count in zip(by_process, counts, strict=True)]
        return torch.cat(real[:: self._replicas])

"""A `transformers.Trainer` that reads from Forebay. Other data goes straight to its base class."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from forebay._errors import PipelineError
from forebay._flatten import IGNORED_LABEL
from forebay._frameworks import check_version, logger, replaced, warn_once
from forebay._hf_batches import Batches, Inputs, batch_size_of, find_stages, pipeline_of, reopen
from forebay._hf_evaluation import Evaluation
from forebay._hf_inputs import model_inputs
from forebay._hf_packing import DocumentBoundaries
from forebay._hf_progress import Progress
from forebay._loader import Loader
from forebay._pipeline import Pipeline

PRIVATE_HOOKS = ("_inner_training_loop", "_init_training_state", "_run_epoch", "_save_checkpoint")
"""Without one of these, a run would not resume where it left off."""


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose data sets may also be pipelines or loaders.

    A pipeline without `batch` is batched by the training arguments, and is read with their
    `data_seed` or `seed`. A loader keeps its own seed and service. Each checkpoint holds the
    position in the data, and resuming seeks to it.

    Attributes:
        train_loader: The loader of the latest `train`, for its `report()` and `stats()`.
    """

    __module__ = "forebay.hf"

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        **named: Any,
    ) -> None:
        check_version("transformers", transformers.__version__)
        for hook in (*PRIVATE_HOOKS, "get_resumed_dataloader"):
            if not hasattr(transformers.Trainer, hook):
                raise PipelineError(
                    f"the Trainer of transformers {transformers.__version__} has no {hook}; "
                    "pip install 'forebay[hf]' for a release that works"
                )
        self.train_loader: Loader | None = None
        self._progress: Progress | None = None
        self._checkpoint_to_resume: str | None = None
        self._eval_loaders: dict[tuple[Pipeline | Loader, int], Loader] = {}
        if args is not None and (size := batch_size_of(train_dataset)):
            # DeepSpeed's settings are filled in from this while the Trainer is made.
            args.per_device_train_batch_size = _per_device(size, args)
        super().__init__(model, args, data_collator, train_dataset, *others, **named)
        self._default_collator = self.data_collator if data_collator is None else None

    def _validate_args(self) -> None:
        # The base class asks for the length, which would index and measure the data in this
        # process even if a service is to read it.
        is_ours = isinstance(self.train_dataset, Pipeline | Loader)
        with replaced(self, "train_dataset", None) if is_ours else nullcontext():
            super()._validate_args()

    # Loaders

    def get_train_dataloader(self) -> Any:
        data = self.train_dataset
        if not isinstance(data, Pipeline | Loader):
            return super().get_train_dataloader()
        if size := batch_size_of(data):
            if self.args.auto_find_batch_size:
                raise PipelineError("auto_find_batch_size sets the size, so remove the batch stage")
            self.args.per_device_train_batch_size = _per_device(size, self.args)
            self._train_batch_size = size
        is_shuffled = find_stages(pipeline_of(data), "shuffle")
        if not is_shuffled and self.args.train_sampling_strategy != "sequential":
            warn_once(
                "the Trainer reads a pipeline in its own order, and train_dataset has no shuffle; "
                "add shuffle(), or set train_sampling_strategy='sequential'"
            )
        loader = self._open(data, self._train_batch_size, self.args.dataloader_drop_last)
        if loader.remaining is None and self.args.max_steps <= 0:
            raise PipelineError("train_dataset repeats without end, so set max_steps")
        if loader.remaining is not None and len(loader) == 0:
            raise PipelineError(
                "train_dataset has no batches; check its filters and its batch size"
            )
        return self._batches(loader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self._eval_data(eval_dataset)
        if not isinstance(data, Pipeline | Loader):
            return super().get_eval_dataloader(eval_dataset)
        if eval_dataset is not None and not isinstance(eval_dataset, str):
            return self.get_test_dataloader(data)
        # The Trainer's own data is read again and again, so it stays open.
        key = (data, self.args.eval_batch_size)
        if key not in self._eval_loaders:
            self._eval_loaders[key] = self._open(*key)
        return self._eval_batches(self._eval_loaders[key])

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Pipeline | Loader):
            return super().get_test_dataloader(test_dataset)
        return self._eval_batches(self._open(test_dataset, self.args.eval_batch_size))

    def num_examples(self, dataloader: Any) -> Any:
        if isinstance(dataloader, Batches):
            return dataloader.count_records()
        return super().num_examples(dataloader)

    def _open(self, data: Pipeline | Loader, size: int, drop_last: bool = False) -> Loader:
        """This rank's loader of batches. `size` and `drop_last` are for data without `batch`."""
        if self.get_sp_size() > 1:
            raise PipelineError("DeepSpeed's sequence parallelism works only on a DataLoader")
        rank = self.args.process_index // self._replicas()
        world_size = self.args.world_size // self._replicas()
        pipeline = pipeline_of(data)
        if batch_size_of(data) is None:
            pipeline = pipeline.batch(size, drop_remainder=drop_last)
        if isinstance(data, Pipeline):
            # A collator works on the CPU. The Trainer moves whatever is not on its device.
            sends_ahead = self.args.device.type == "cuda" and not self._has_own_collator()
            return Loader(
                pipeline,
                seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
                rank=rank,
                world_size=world_size,
                output="torch",
                device=self.args.device if sends_ahead else None,
            )
        if data._handle.destination.output == "jax":
            raise PipelineError("the Trainer takes PyTorch tensors, so remove output='jax'")
        loader = (
            data if pipeline is pipeline_of(data) else reopen(data, pipeline, (rank, world_size))
        )
        if (loader.rank, loader.world_size) != (rank, world_size):
            raise PipelineError(
                f"the loader reads as rank {loader.rank} of {loader.world_size}, but this is the "
                f"Trainer's data-parallel rank {rank} of {world_size}; give the loader that rank "
                "and world_size, or pass its pipeline"
            )
        return loader

    def _batches(self, loader: Loader) -> Batches:
        boundaries = DocumentBoundaries(self, pipeline_of(loader))
        return Batches(
            loader, lambda batch: boundaries.keep_apart(batch, model_inputs(self, batch))
        )

    def _replicas(self) -> int:
        """How many processes work on the same batch."""
        return int(self.get_tp_size() * self.get_cp_size())

    def _has_own_collator(self) -> bool:
        return self.data_collator is not self._default_collator

    # Training

    def _inner_training_loop(self, *args: Any, **named: Any) -> Any:
        self._checkpoint_to_resume = named.get("resume_from_checkpoint")
        return super()._inner_training_loop(*args, **named)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        self.train_loader = self._progress = None
        if not isinstance(dataloader, Batches):
            return values
        self.train_loader = dataloader.loader
        self._progress = Progress(dataloader.loader, args.gradient_accumulation_steps)
        if self._checkpoint_to_resume is None:
            return values
        if args.ignore_data_skip:
            logger.warning(
                "ignore_data_skip is set, so the epoch is read from its start again; without it, "
                "the loader seeks to the checkpoint's position at no cost"
            )
            return values
        self._progress.resume(Path(self._checkpoint_to_resume))

        epochs, steps_per_epoch, *sizes, max_steps = values
        extra_steps = self._progress.extra_steps()
        if args.max_steps <= 0:
            max_steps += extra_steps
        elif extra_steps:
            epochs = math.ceil((max_steps - extra_steps) / steps_per_epoch)
        return epochs, steps_per_epoch, *sizes, max_steps

    def _init_training_state(self, *args: Any, **named: Any) -> Any:
        """Returns the epoch to begin in, and how many of its batches are done."""
        from_step_number = super()._init_training_state(*args, **named)
        if not (self._progress and self.train_loader) or self._progress.resumed_step is None:
            return from_step_number
        if self.state.global_step >= self.state.max_steps:
            return self.state.num_train_epochs, 0
        return self.train_loader.epoch, self._progress.batches_done()

    def _run_epoch(self, **named: Any) -> Any:
        progress = self._progress
        is_first = named["epoch"] == named["epochs_trained"]
        if progress is None or progress.resumed_step is None or not is_first:
            return super()._run_epoch(**named)
        remaining = named["train_dataloader"].loader.remaining
        if remaining is not None:
            batches = named["steps_trained_in_current_epoch"] + remaining
            named["steps_in_epoch"] = batches
            named["num_update_steps_per_epoch"] = progress.steps_for(batches)
        # The base class restores the generators after its first fetch, too late for a collator
        # that draws from them.
        self._load_rng_state(named["resume_from_checkpoint"])
        with replaced(self, "_load_rng_state", lambda checkpoint: None):
            return super()._run_epoch(**named)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Batches):
            return dataloader  # its loader is there already
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, *args: Any, **named: Any) -> Any:
        if self._progress:
            self._progress.note_fetch(self.state.global_step)
        return super().get_batch_samples(*args, **named)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        if not (batch_samples and all(isinstance(each, Inputs) for each in batch_samples)):
            return super()._get_num_items_in_batch(batch_samples, device)
        counted = [_unlabelled(each) if each.is_stand_in else each for each in batch_samples]
        count = super()._get_num_items_in_batch(counted, device)
        # A step with no labels at all would divide by zero.
        return count.masked_fill(count == 0, 1) if torch.is_tensor(count) else count

    def training_step(self, model: Any, inputs: Any, *args: Any, **named: Any) -> Any:
        if not (isinstance(inputs, Inputs) and inputs.is_stand_in):
            return super().training_step(model, inputs, *args, **named)
        compute_loss = self.compute_loss
        with replaced(
            self, "compute_loss", lambda *args, **named: 0 * compute_loss(*args, **named)
        ):
            return super().training_step(model, inputs, *args, **named)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # First, so that a checkpoint that the Trainer has finished is complete.
        if self._progress:
            step = self.state.global_step
            checkpoint = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            self._progress.save(checkpoint, step, is_main=self.args.should_save)
        super()._save_checkpoint(model, trial)

    # Evaluation

    def evaluate(self, eval_dataset: Any = None, *args: Any, **named: Any) -> Any:
        with self._eval_batch_size_from(self._eval_data(eval_dataset)):
            return super().evaluate(eval_dataset, *args, **named)

    def predict(self, test_dataset: Any, *args: Any, **named: Any) -> Any:
        with self._eval_batch_size_from(test_dataset):
            return super().predict(test_dataset, *args, **named)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = (dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if not isinstance(dataloader, Batches):
            return super().evaluation_loop(*arguments)
        evaluation = Evaluation(self, dataloader, self._replicas())
        with self._eval_batch_size_from(dataloader.loader), evaluation.attached():
            output = super().evaluation_loop(*arguments)
        return evaluation.corrected(output, f"{metric_key_prefix}_loss")

    def _eval_data(self, eval_dataset: Any) -> Any:
        if isinstance(eval_dataset, str):
            return self.eval_dataset[eval_dataset]
        return self.eval_dataset if eval_dataset is None else eval_dataset

    def _eval_batches(self, loader: Loader) -> Batches:
        if loader.remaining is None:
            raise PipelineError("this pipeline repeats without end; to evaluate on it, add take(n)")
        if self.is_in_train and loader is self.train_loader:
            raise PipelineError(
                "a loader has one position, so training and evaluation cannot share it; make a "
                "second Loader, or pass the pipeline"
            )
        loader.set_epoch(0)  # so that every evaluation sees the same records
        return self._batches(loader)

    def _eval_batch_size_from(self, data: Any) -> AbstractContextManager[None]:
        size = batch_size_of(data)
        if size is None:
            return nullcontext()
        return replaced(self.args, "per_device_eval_batch_size", _per_device(size, self.args))


def _per_device(size: int, args: Any) -> int:
    """A process has several devices only under `DataParallel`, which splits each batch."""
    devices = max(1, int(args.n_gpu))
    if size % devices:
        raise PipelineError(f"batch({size}) cannot be split evenly among {devices} GPUs")
    return size // devices


def _unlabelled(inputs: Inputs) -> dict[str, Any]:
    labels = [name for name in ("labels", "shift_labels") if torch.is_tensor(inputs.get(name))]
    return inputs | {name: torch.full_like(inputs[name], IGNORED_LABEL) for name in labels}

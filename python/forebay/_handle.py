"""Opens a `Loader`'s native half at first use, and closes it.

Opening is late because a loader is often made before its process knows its rank. A question about
the data, such as `classes`, opens the native loader but does not fix the rank: if the rank has
changed by the time that a reader is needed, the native loader is opened again.
"""

from __future__ import annotations

import json
import weakref
from dataclasses import dataclass, replace
from typing import Any

from forebay import _agreement, _lightning, _native, _ranks
from forebay._base_output import Lookup
from forebay._batch import own_bfloat16
from forebay._changes import Snapshot
from forebay._errors import DataError, PipelineError, StateError
from forebay._outputs import Destination
from forebay._pipeline import Pipeline
from forebay._readers import Reader, SyntheticReader
from forebay._settings import Settings


@dataclass(frozen=True)
class Final:
    """What can still be asked of a loader once it is closed."""

    errors: list[DataError]
    stats: dict[str, Any]
    report: str
    state: str | None


class Handle:
    """Owns the native loader, which closes when this is collected."""

    def __init__(
        self,
        pipeline: Pipeline,
        settings: Settings,
        rank: tuple[int, int] | None,
        destination: Destination,
    ) -> None:
        self.pipeline = pipeline
        self.settings = settings
        self.destination = destination
        self.is_closed = False
        self.final: Final | None = None
        self.real: Handle | None = None
        """For a synthetic loader, the handle whose native loader it borrows."""
        self._given_rank = rank
        self._native: _native.Loader | None = None
        self._reader: Reader | None = None
        self._is_rank_guessed = False
        self._local_world_size: int | None = None
        self._snapshot = Snapshot(())

    def __getstate__(self) -> dict[str, Any]:
        if self.real or (self._reader and self._reader.has_moved):
            raise TypeError("a loader in use cannot be pickled; save its state_dict() instead")
        return self.__dict__ | {"_native": None, "_reader": None, "_snapshot": Snapshot(())}

    def native(self) -> _native.Loader:
        """The native loader, for questions whose answer is the same on every rank."""
        self._check_usable()
        return self._native or self._open(may_guess_rank=True)

    def reader(self, listing: str | None = None) -> Reader:
        """The first call fixes the rank. `listing` names the files, unless they are open."""
        self._check_usable()
        if self._reader is None:
            if self._native and self._has_launch_changed(self._native):
                self._native.close()
                self._native = None
            output = self.destination.open(self.pipeline, self.settings.seed)
            native = self._native or self._open(may_guess_rank=False, listing=listing)
            if listing is None:
                native = self._native = self._agreed(native)
            with own_bfloat16(output.has_own_bfloat16):
                lookups = [Lookup(*parts) for parts in native.lookups()]
            if lookups:
                output.finish_with(lookups, self.pipeline._native.mask)
            self._reader = Reader(native, output)
        return self._reader

    def load_state(self, state: str, listing: str | None) -> None:
        """`listing` is that of the state, by which its files are told from those added since."""
        reader = self.reader(listing)
        try:
            reader.load_state(state)
        except StateError:
            if listing is None or json.loads(listing) == _found(reader.native)["listing"]:
                raise
            native = self._open_again(reader.native, listing=listing)
            try:
                native.load_state(state)
            except BaseException:
                native.close()
                raise
            self._replace(reader, native)

    def refresh(self) -> bool:
        reader = self.reader()
        state = json.loads(reader.state())
        if self.real or "listing" not in state:
            return False
        is_over = reader.remaining() == 0
        if not is_over and (state["position"] or state.get("unordered", {}).get("received")):
            raise PipelineError(
                "refresh() takes in new files between epochs, and this one is under way; finish "
                "it, or call set_epoch first"
            )
        epoch = state["epoch"] + (is_over and state["position"] > 0)
        native = self._open_again(reader.native, refreshed_epoch=epoch)
        native = self._agreed(native, is_refresh=True)
        has_changed = native.fingerprint() != reader.native.fingerprint()
        # A service tells the later ranks what this one reads. An embedded loader keeps its cache.
        if has_changed or self.settings.address():
            self._replace(reader, native)
        else:
            native.close()
        reader.set_epoch(epoch)
        return has_changed

    def is_reading(self) -> bool:
        """Whether this process has a reader, which can be asked for its position."""
        if self._reader is None or self.is_closed:
            return False
        return not self._reader.native.is_inherited()

    def errors(self) -> list[DataError]:
        if self.final:
            return self.final.errors
        return self._native.errors() if self._native and not self.is_closed else []

    def check_rank(self) -> None:
        """Refuse to read on with a rank that a later process group contradicts."""
        rank, world_size = self.reader().native.rank()
        if self._given_rank is not None:
            return
        now = self._group_rank()
        if now not in (None, (rank, world_size)):
            raise PipelineError(
                f"this loader was first used as rank {rank} of {world_size}, before the "
                f"process group made (rank, world_size) {now}; make the loader after the group "
                "(with Lightning, in train_dataloader), or pass rank and world_size"
            )

    def warn_of_changed_dataset(self) -> None:
        self._snapshot.warn_of_change()

    def synthetic(self, length: int | None) -> Handle:
        twin = Handle(self.pipeline, self.settings, self._given_rank, self.destination)
        twin._reader = SyntheticReader(self.reader(), length)
        twin._native = self._native
        twin.real = self
        return twin

    def close(self) -> None:
        native = self._native
        if native and not (self.is_closed or self.real or native.is_inherited()):
            state = self._reader.state() if self._reader else None
            self.final = Final(native.errors(), native.stats(), native.report(), state)
            (self._reader or native).close()
        self.is_closed = True

    def _open(self, *, may_guess_rank: bool, listing: str | None = None) -> _native.Loader:
        self._is_rank_guessed = may_guess_rank and self._given_rank is None and _ranks.is_pending()
        split = self.destination.split()
        if split and split.has_replicas and not self.settings.deterministic:
            raise PipelineError(
                "processes that are replicas under this sharding need the same batches in the same "
                "order, so leave out deterministic=False"
            )
        of_sharding = split[:2] if split else None
        rank = (0, 1) if self._is_rank_guessed else _ranks.resolve(self._given_rank, of_sharding)
        self._local_world_size = _lightning.local_world_size()
        self._native = self._start(replace(self.settings, listing=listing), rank)
        return self._native

    def _group_rank(self) -> tuple[int, int] | None:
        """What the sharding or else the process group makes this process."""
        split = self.destination.split()
        return split[:2] if split else _ranks.from_framework()

    def _open_again(self, native: _native.Loader, **changes: Any) -> _native.Loader:
        """Another native loader for the same rank, with a mixture's inputs where they stand."""
        settings = replace(self.settings, resumed=native.resumed(), **changes)
        return self._start(settings, native.rank())

    def _start(self, settings: Settings, rank: tuple[int, int] | None) -> _native.Loader:
        if not settings.address():
            datasets = self.pipeline._hosted.make_datasets()
            self._snapshot = Snapshot(datasets if settings.processes != 0 else ())
        native = _native.Loader(
            self.pipeline._native, settings, rank, self._local_world_size, self._check_usable
        )
        weakref.finalize(self, native.close)
        return native

    def _replace(self, reader: Reader, native: _native.Loader) -> None:
        reader.native.close()
        self._native = reader.native = native

    def _agreed(self, native: _native.Loader, *, is_refresh: bool = False) -> _native.Loader:
        """`native`, or one in its place that has the files which the first rank has found."""
        rank, world_size = native.rank()
        # Replicas have to agree too, even if they are all one rank.
        has_peers = world_size > 1 or self.destination.split() is not None
        is_in_group = has_peers and (rank, world_size) in (
            self._group_rank(),
            _ranks.from_framework(),
        )
        own = _found(native)
        if self.settings.address() or not is_in_group or own["listing"] is None:
            return native
        first = _agreement.first_found(self.pipeline, own, is_refresh)
        if first["listing"] == own["listing"]:
            return native
        again = self._open_again(native, listing=json.dumps(first["listing"]))
        native.close()
        if _found(again)["listing"] == first["listing"]:
            return again
        again.close()
        if self._native is native:
            self._native = None
        raise DataError(
            f"rank {rank} sees other files than rank {first['rank']}, so they would repeat some "
            f"records and miss others: {_spell(own)} here, and {_spell(first)} there; give all "
            "ranks the same files, or pass world_size=1 if each is to read its own"
        )

    def _has_launch_changed(self, native: _native.Loader) -> bool:
        """Whether `native` was opened for another rank, or for another share of the host."""
        if self._is_rank_guessed or self._local_world_size != _lightning.local_world_size():
            return True
        return self._given_rank is None and self._group_rank() not in (None, native.rank())

    def _check_usable(self) -> None:
        _ranks.refuse_data_loader_worker()
        if self.is_closed:
            raise PipelineError("this loader is closed")
        has_moved = self.real or (self._reader and self._reader.has_moved)
        if self._native and not has_moved and self._native.is_inherited():
            self._native = self._reader = None  # the parent process only asked about the data


def _found(native: _native.Loader) -> dict[str, Any]:
    return {"rank": native.rank()[0], "listing": json.loads(native.state()).get("listing")}


def _spell(found: dict[str, Any]) -> str:
    return "{files} files of {bytes} bytes".format_map(found["listing"])

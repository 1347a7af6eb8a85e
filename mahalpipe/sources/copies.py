"""Each file of another format is converted to Parquet once, and the copy kept in the output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from mahalpipe.cache import Cache
from mahalpipe.cancellation import check_cancelled
from mahalpipe.encoding import digest
from mahalpipe.errors import BadFilesError, DataError
from mahalpipe.formats.csv.needs import Needs
from mahalpipe.formats.files.footers import end_checksum
from mahalpipe.formats.files.kinds import Format
from mahalpipe.formats.files.listing import SourceFile
from mahalpipe.job import Settings, Source
from mahalpipe.job.schema import Csv
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.spec import FitSpec
from mahalpipe.sources.pivot.columns import long_needs
from mahalpipe.storage import Stat, Store
from mahalpipe.version import NUMERICS
lazy from mahalpipe.formats.conversion import convert
lazy from mahalpipe.sources.sql.expressions import column_names

Copy = SourceFile | BadFilesError  # the Parquet, or why there is none


def csv_needs(job: Settings, saved: FittedModel | None) -> Callable[[Source], Needs]:
    """Deferred, since a job with no CSV has no use for it."""

    def needs(source: Source) -> Needs:
        entries: Sequence[str | dict[str, str]] = job.features
        spec = saved.spec if saved else FitSpec.from_job(job)
        division = spec.division
        codes = [source.null_values]
        if saved:
            # Under a pivot, a pattern cannot find the tag of a sensor that has died.
            entries = [*entries, *saved.feature_entries] if source.pivot else entries
            entries = entries or saved.feature_entries
            if saved.spec.null_values != source.null_values:
                codes.append(saved.spec.null_values)
        entries = [*entries, *(spec.context or ())]
        coded = (name for each in codes if isinstance(each, dict) for name in each)
        texts = [text for entry in entries if isinstance(entry, dict) for text in entry.values()]
        keep = job.output.keep
        return Needs(
            numbers=tuple(
                filter(None, [*(e for e in entries if isinstance(e, str)), job.model.weights])
            ),
            computed=_columns_in(texts),
            filtered=_columns_in([job.input.where, job.training.where]),
            keys=(
                *division.group_by,
                *((spec.time.column, *spec.time.series) if spec.time else ()),
            ),
            label=division.label,
            others=(*(() if keep == "all" else keep), *coded),
            excluded=tuple(job.exclude),
            keep_all=keep == "all",
            null_values=tuple(filter(None, codes)),
        )

    return needs


def _columns_in(expressions: Sequence[str | None]) -> tuple[str, ...]:
    if not any(expressions):
        return ()
    return tuple(n for text in expressions if text for n in column_names(text, "where or features"))


@dataclass(frozen=True, repr=False)
class Order:
    """A copy to be made, unless the cache has one under its key."""

    key: str
    file: SourceFile
    write: Callable[[str, bool], None]  # given a local path, and whether a preview will do
    fault: type[DataError]  # the errors that blame a file, and so need not stop the run


class Workers(Protocol):
    """Where the conversions run."""

    def work_on(self, paths: Sequence[tuple[Store, str]]) -> None: ...

    def convert_each[T](self, convert: Callable[[T], Copy], items: Sequence[T]) -> list[Copy]: ...

    def require_footer(self, path: str, n_bytes: int) -> None: ...


@dataclass(frozen=True, repr=False)
class Copies:
    """The Parquet copies of files in other formats. Each is made once, and kept until its file
    changes."""

    workers: Workers
    cache: Cache
    needs: Callable[[Source], Needs]
    # Where no file may be read whole: one with no copy yet gets a copy of its first rows here.
    previews: Cache | None = None
    previewed: set[str] = field(default_factory=set)
    _made: dict[str, Copy] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        """The files that this run uses in the cache's folder."""
        return {name for key in self._made for name in (key, f"{key}.parquet")}

    def of(self, files: list[SourceFile], source: Source) -> list[Copy]:
        needs = self.needs(source)
        if source.pivot:
            needs = long_needs(source.pivot, needs)
        settings = source.csv or Csv()
        settings_key = digest(NUMERICS, needs, settings)
        orders = [
            Order(
                digest(settings_key, file.path, file.stat, end_checksum(file)),
                file,
                partial(_convert, file, needs, settings),
                DataError,
            )
            for file in files
        ]
        return self.made(orders)

    def made(self, orders: Sequence[Order]) -> list[Copy]:
        pending = {}
        for order in orders:
            if found := self._made.get(order.key) or self._find(order.file, order.key):
                self._made[order.key] = found
            else:
                pending[order.key] = order
        if self.previews:
            self.previewed.update(pending)
            for key, order in pending.items():
                self._made[key] = _make(self.previews, order, preview=True)
        elif pending:
            self.workers.work_on([(self.cache.store, self.cache.folder.rpartition("/")[0])])
            made = self.workers.convert_each(partial(_make, self.cache), [*pending.values()])
            self._made.update(zip(pending, made, strict=True))
        return [self._made[order.key] for order in orders]

    def _find(self, file: SourceFile, key: str) -> SourceFile | None:
        stat = self.cache.store.stat(_copy_path(self.cache, key))
        whole = stat is not None and self.cache.get(Stat, key) == stat
        return _copy(file, self.cache, key, stat) if stat and whole else None


def _copy_path(cache: Cache, key: str) -> str:
    return f"{cache.folder}/{key}.parquet"


def _copy(file: SourceFile, cache: Cache, key: str, stat: Stat) -> SourceFile:
    return replace(
        file, path=_copy_path(cache, key), stat=stat, format=Format.PARQUET, store=cache.store
    )


def _convert(file: SourceFile, needs: Needs, settings: Csv, target: str, preview: bool) -> None:
    convert(file, target, needs, settings, check_cancelled, preview)


def _make(cache: Cache, order: Order, preview: bool = False) -> Copy:
    key = order.key
    try:
        with cache.store.writing(_copy_path(cache, key)) as draft:
            order.write(draft, preview)
    except order.fault as error:
        # Only the message: a traceback would hold the file's rows.
        return BadFilesError(getattr(error, "faults", None) or {order.file.path: str(error)})
    cache.store.flush([_copy_path(cache, key)])  # before the record that vouches for it
    stat = cache.store.stat(_copy_path(cache, key))
    assert stat is not None
    cache.put(key, stat)
    return _copy(order.file, cache, key, stat)

"""Each CSV file of a job is converted to Parquet once, and the copy kept in the output."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import add

from mahalpipe.cache import Cache
from mahalpipe.encoding import digest
from mahalpipe.engine import Engine, check_cancelled
from mahalpipe.job import Settings, Source
from mahalpipe.job.schema import Csv
from mahalpipe.model.fitted import FittedModel
from mahalpipe.sources.csv.layout import Needs
from mahalpipe.sources.files.footers import end_checksum
from mahalpipe.sources.files.listing import SourceFile
from mahalpipe.storage import Stat, Store
from mahalpipe.version import NUMERICS

_CONVERSION_BYTES = 200_000_000


def csv_needs(job: Settings, saved: FittedModel | None) -> Callable[[Source], Needs]:
    """Deferred, since a job with no CSV has no use for it."""

    def needs(source: Source) -> Needs:
        entries: Sequence[str | dict[str, str]] = job.features
        groups, label = job.group_by, job.classify.label if job.classify else None
        codes = [source.null_values]
        if saved:
            entries, groups, label = entries or saved.feature_entries, saved.group_by, saved.label
            if saved.settings["null_values"] != source.null_values:
                codes.append(saved.settings["null_values"])
        coded = (name for each in codes if isinstance(each, dict) for name in each)
        texts = [text for entry in entries if isinstance(entry, dict) for text in entry.values()]
        keep = job.output.keep
        return Needs(
            numbers=tuple(
                filter(None, [*(e for e in entries if isinstance(e, str)), job.model.weights])
            ),
            computed=_columns_in(texts),
            filtered=_columns_in([job.input.where, job.training.where]),
            keys=tuple(groups),
            label=label,
            others=(*(() if keep == "all" else keep), *coded),
            keep_all=keep == "all",
            null_values=tuple(filter(None, codes)),
        )

    return needs


def _columns_in(expressions: Sequence[str | None]) -> tuple[str, ...]:
    if not any(expressions):
        return ()
    from mahalpipe.sources.expressions import column_names

    return tuple(n for text in expressions if text for n in column_names(text, "where or features"))


class CsvCopies:
    """The Parquet copies of CSV files. Each is made once, and kept until its file changes."""

    def __init__(self, engine: Engine, cache: Cache, needs: Callable[[Source], Needs]) -> None:
        self.engine, self.cache, self.needs = engine, cache, needs
        self._made: dict[str, SourceFile] = {}

    @property
    def names(self) -> set[str]:
        """The files that this run uses in the cache's folder."""
        return {name for key in self._made for name in (key, f"{key}.parquet")}

    def keys(self, files: list[SourceFile], source: Source) -> list[str]:
        settings = digest(NUMERICS, self.needs(source), (source.csv or Csv()).model_dump())
        return [digest(settings, file.path, file.stat, end_checksum(file)) for file in files]

    def find(self, file: SourceFile, key: str) -> SourceFile | None:
        stat = self.cache.store.stat(_copy_path(self.cache, key))
        return (
            _copy(file, self.cache, key, stat) if stat and self.cache.get(key) == [*stat] else None
        )

    def __call__(self, files: list[SourceFile], source: Source) -> list[SourceFile]:
        keys, pending = self.keys(files, source), {}
        for key, file in zip(keys, files, strict=True):
            if found := self._made.get(key) or self.find(file, key):
                self._made[key] = found
            else:
                pending[key] = file
        if pending:
            task = partial(_convert, self.cache, self.needs(source), source.csv or Csv())
            made = self.engine.map_reduce(
                "Reading CSV", [*pending.items()], task, add, _CONVERSION_BYTES
            )
            self._made |= zip(pending, made, strict=True)
        return [self._made[key] for key in keys]


class CsvPreviews:
    """Stands in for `CsvCopies` where no file may be read whole: a file that has no copy yet
    gets one of its first rows, in `scratch`."""

    def __init__(self, copies: CsvCopies, scratch: str) -> None:
        self.copies, self.cache, self.used = copies, Cache(Store(), scratch), False

    def __call__(self, files: list[SourceFile], source: Source) -> list[SourceFile]:
        found, needs = [], self.copies.needs(source)
        for key, file in zip(self.copies.keys(files, source), files, strict=True):
            if (copy := self.copies.find(file, key)) is None:
                [copy] = _convert(self.cache, needs, source.csv or Csv(), (key, file), max_blocks=1)
                self.used = True
            found.append(copy)
        return found


def _copy_path(cache: Cache, key: str) -> str:
    return f"{cache.folder}/{key}.parquet"


def _copy(file: SourceFile, cache: Cache, key: str, stat: Stat) -> SourceFile:
    return replace(file, path=_copy_path(cache, key), stat=stat, is_csv=False, store=cache.store)


def _convert(
    cache: Cache,
    needs: Needs,
    settings: Csv,
    item: tuple[str, SourceFile],
    max_blocks: int | None = None,
) -> list[SourceFile]:
    from mahalpipe.sources.csv.conversion import convert_csv

    key, file = item
    with cache.store.writing(_copy_path(cache, key)) as draft:
        convert_csv(file, draft, needs, settings, check_cancelled, max_blocks)
    stat = cache.store.stat(_copy_path(cache, key))
    assert stat is not None
    cache.put(key, stat)
    return [_copy(file, cache, key, stat)]

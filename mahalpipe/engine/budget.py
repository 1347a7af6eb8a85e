"""All the memory arithmetic: what each pass is projected to hold, and how many units fit at once.

The terms are upper estimates, and `tests/test_memory.py` measures their sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mahalpipe.engine.machine import available_bytes
from mahalpipe.errors import JobError
from mahalpipe.formats.files import parquet
from mahalpipe.formats.files.footers import ParquetSource, is_within
from mahalpipe.job.schema import EngineSettings
from mahalpipe.sources.batches import Reader
from mahalpipe.sources.bundles import Bundle, Stored
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.units import FileUnit, Unit
from mahalpipe.stats.arrays import TILE_ROWS
from mahalpipe.storage.ranges import BLOCK_BYTES, FETCHING_BLOCKS

FLOAT_BYTES = 8
PROCESS_BYTES = 170_000_000  # the interpreter with our libraries loaded, before any data
CONVERSION_BYTES = 200_000_000  # one text file on its way to Parquet
_SHARE_OF_MACHINE = 0.8

# Copies of a stratum's matrix that are alive at once: partial merges, covariances and factors.
FITTING_COPIES = 12
SWEEPING_COPIES = 6
SCORING_COPIES = 4
_STRATUM_OVERHEAD_BYTES = 400  # its values as Python objects

_NAME_COPIES = 12  # as read, as Python objects, and in the model's document
_FOOTER_EXPANSION = 10  # from its bytes to the objects that describe each column chunk
_PAGE_ROWS = 1024  # a writer may put this many in a page, however long they are
_PAGE_COPIES = 3  # as read, decompressed and decoded
_BYTES_PER_RANKED_ROW = 160  # under `top`, through the merges that wait on each other
_WORKING_COLUMNS = 4  # of a batch: distances, p-values, codes and flags
_COPIES_OF_ADDED_COLUMN = 2  # as computed, and as encoded
_TILE_COPIES = 3  # centred, whitened and packed
_UNIT_MATRICES = 6  # a batch's products, and the sums that they join
_TEXT_BATCHES = 4  # as read, joined, filtered and encoded
_TEXT_EXPANSION = 4  # of a row group's stored size, once dictionaries are undone

_SORTED_COLUMNS = 24  # orders, averages and verdicts
_SORTED_COPIES = 3  # of the features: as read, of the row before, and adjusted
_SAMPLE_COPIES = 3  # while two halves are merged, or blocks of it are refitted
_SAMPLE_COLUMNS = 5  # besides the features

_SEARCH_BYTES = 110_000_000
_SEARCH_MATRICES = 400
_SEARCH_BYTES_PER_VALUE = 150
_PAIRS_BYTES = 100_000_000  # the rows held for the pairs of classes that are solved together
_PAIRS_BYTES_PER_VALUE = 800
_LIBSVM_BYTES = 110_000_000  # scikit-learn and SciPy, loaded
_KERNEL_SAMPLE_COPIES = 6
_GRAM_COPIES = 4
KERNEL_CACHE_BYTES = 200_000_000


@dataclass(frozen=True)
class Demand:
    """The memory that a pass asks for."""

    unit_bytes: int = 0  # for each unit that is running
    shared_bytes: int = 0  # in each process, for the model and the like
    driver_bytes: int = 0  # for work between passes, which the allocator may hold on to


@dataclass(frozen=True)
class Allotment:
    """What a pass is given."""

    at_once: int  # units, per worker on a cluster
    peak_bytes: int


@dataclass(frozen=True)
class Budget:
    """The memory that a run may use."""

    settings: EngineSettings
    worker_bytes: int | None = None  # the least that a cluster's workers are allowed

    @property
    def limit_bytes(self) -> int:
        return self.settings.memory_bytes or int(
            _SHARE_OF_MACHINE * (self.worker_bytes or available_bytes())
        )

    def allot(self, demand: Demand, wanted: int) -> Allotment:
        """As many of the `wanted` units at once as fit. Raises unless one does."""
        process_bytes = PROCESS_BYTES + demand.shared_bytes
        fixed_bytes = process_bytes + demand.driver_bytes
        each_bytes = demand.unit_bytes
        if self.settings.scheduler == "processes":
            each_bytes += process_bytes
        fitting = (self.limit_bytes - fixed_bytes) // max(each_bytes, 1)
        if fitting < 1:
            raise self._too_little(fixed_bytes + each_bytes)
        at_once = min(fitting, wanted)
        return Allotment(at_once, fixed_bytes + at_once * each_bytes)

    def spare_bytes(self, unit_bytes: int) -> int:
        """What is left for the groups or classes of a fit, beside one unit."""
        return self.limit_bytes - PROCESS_BYTES - unit_bytes

    def require_footer(self, path: str, n_bytes: int) -> None:
        if (needed_bytes := PROCESS_BYTES + _FOOTER_EXPANSION * n_bytes) > self.limit_bytes:
            raise JobError(
                f"The footer of {path} takes about {needed_bytes / 1e6:,.0f} MB to read, but "
                f"{self._limit_text}, or rewrite the file with fewer, larger row groups."
            )

    @property
    def _limit_text(self) -> str:
        if self.settings.memory:
            return f"`engine.memory` is {self.settings.memory}. Raise it"
        owner = "a worker" if self.worker_bytes else "this machine or container"
        return f"{owner} can spare {self.limit_bytes / 1e6:,.0f} MB. Use a larger one"

    def _too_little(self, needed_bytes: int) -> JobError:
        return JobError(
            f"With one unit at a time, this job needs about {needed_bytes / 1e6:,.0f} MB, but "
            f"{self._limit_text}, or use fewer features, groups or carried columns."
        )


def strata_bytes(n_strata: int, n_features: int, copies: int, name_bytes: int = 0) -> int:
    """`name_bytes` is the length of all their values as text."""
    matrix_bytes = FLOAT_BYTES * n_features * (n_features + 1)
    return n_strata * (copies * matrix_bytes + _STRATUM_OVERHEAD_BYTES) + _NAME_COPIES * name_bytes


def ranking_bytes(n_ranked: int) -> int:
    return _BYTES_PER_RANKED_ROW * n_ranked


def sample_bytes(n_rows: int, n_features: int) -> int:
    return _SAMPLE_COPIES * FLOAT_BYTES * n_rows * (n_features + _SAMPLE_COLUMNS)


def search_bytes(n_rows: int, n_features: int) -> int:
    """For a search or a solver that works on a sample in memory."""
    full_bytes = _SEARCH_BYTES + _SEARCH_MATRICES * FLOAT_BYTES * n_features**2
    return min(full_bytes, _SEARCH_BYTES_PER_VALUE * n_rows * (n_features + _WORKING_COLUMNS))


def planes_bytes(n_rows: int, n_features: int) -> int:
    """For a linear SVM, with any number of classes."""
    pairs_bytes = min(_PAIRS_BYTES, _PAIRS_BYTES_PER_VALUE * n_rows * n_features)
    return search_bytes(n_rows, n_features) + pairs_bytes


def kernel_bytes(n_rows: int, n_features: int, n_landmarks: int) -> int:
    """For an RBF SVM on a sample of `n_rows`, which is then reduced to `n_landmarks`."""
    cache_bytes = min(KERNEL_CACHE_BYTES, FLOAT_BYTES * n_rows**2)
    n_values = _KERNEL_SAMPLE_COPIES * n_rows * n_features
    n_values += _GRAM_COPIES * min(n_landmarks, n_rows) ** 2
    return _LIBSVM_BYTES + cache_bytes + FLOAT_BYTES * n_values


def unit_bytes(dataset: Dataset[Unit], reader: Reader, added_columns: int = 0) -> int:
    """The peak of one running unit."""
    request = reader.request
    n_features = len(reader.features)
    files = [unit for unit in dataset.units if isinstance(unit, Stored)]
    sources = {id(piece.source): piece.source for unit in files for piece in unit.pieces}.values()
    row_groups = (group for source in sources for group in source.row_groups)
    group_rows, group_bytes = max(row_groups, default=(0, 0))
    batch_rows = min(request.batch_rows, max((unit.n_rows for unit in dataset.units), default=0))

    decoding_bytes = _decoding_bytes(group_rows, batch_rows, request)
    bundles = (unit for unit in files if isinstance(unit, Bundle))
    # A bundle is held as read, as joined and as scored.
    decoding_bytes += 3 * max((sum(p.n_bytes for p in each.pieces) for each in bundles), default=0)
    fetched_bytes = 0
    if sizes := [source.stored.stat.size for source in sources if source.stored.store.remote]:
        held_bytes = min(group_bytes, parquet.PREFETCH_BYTES)
        fetched_bytes = min(max(sizes), held_bytes + FETCHING_BLOCKS * BLOCK_BYTES)
    filtered_columns = len(request.columns) if reader.where else 0
    batch_columns = filtered_columns + _COPIES_OF_ADDED_COLUMN * added_columns + _WORKING_COLUMNS
    batch_bytes = FLOAT_BYTES * batch_rows * batch_columns
    tile_bytes = FLOAT_BYTES * n_features * _TILE_COPIES * min(batch_rows, TILE_ROWS)
    matrix_bytes = FLOAT_BYTES * _UNIT_MATRICES * n_features**2
    text_bytes = 0
    if request.unsized:
        text_bytes = min(_TEXT_BATCHES * parquet.BATCH_BYTES, _TEXT_EXPANSION * group_bytes)
    file_bytes = max((_file_bytes(source, request) for source in sources), default=0)
    reading_bytes = file_bytes + decoding_bytes + fetched_bytes + text_bytes
    return reading_bytes + batch_bytes + tile_bytes + matrix_bytes


def sorting_bytes(units: Sequence[FileUnit], reader: Reader) -> int:
    """To hold these units whole with their verdicts, and put them in time order."""
    n_columns = _SORTED_COLUMNS + _SORTED_COPIES * (len(reader.features) + len(reader.context))
    stored_bytes = sum(piece.n_bytes for unit in units for piece in unit.pieces)
    return stored_bytes + FLOAT_BYTES * n_columns * sum(unit.n_rows for unit in units)


def _file_bytes(source: ParquetSource, request: parquet.ReadRequest) -> int:
    """What an open file holds: its footer, and a page of each column with very long values."""
    page_bytes = 0
    if source.bulky_columns:
        row_bytes = sum(n for path, n in source.bulky_columns if is_within(path, request.columns))
        page_bytes = row_bytes * min(max(source.row_groups)[0], _PAGE_ROWS)
    return _FOOTER_EXPANSION * source.footer_bytes + _PAGE_COPIES * page_bytes


def _decoding_bytes(group_rows: int, batch_rows: int, request: parquet.ReadRequest) -> int:
    """What decoding a row group holds, the batch in hand included."""
    n_columns = len(request.columns)
    reader_bytes = min(parquet.READER_BYTES, 4 * FLOAT_BYTES * group_rows)
    if parquet.decodes_by_column(group_rows, request):
        column_bytes = FLOAT_BYTES * group_rows * n_columns
        return column_bytes + 2 * parquet.READER_BYTES + len(request.unsized) * reader_bytes
    n_values = n_columns + sum(request.vectors.values())
    return n_columns * reader_bytes + 2 * FLOAT_BYTES * n_values * min(
        batch_rows, parquet.STREAMED_ROWS
    )

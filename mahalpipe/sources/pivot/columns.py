"""What a pivot asks of the long rows, and the columns that it gives."""

from collections.abc import Collection, Sequence

import pyarrow as pa

from mahalpipe.errors import DataError, listed, nearest
from mahalpipe.formats.csv.needs import Needs
from mahalpipe.job import Source
from mahalpipe.job.schema import Pivot
from mahalpipe.sources.features import is_pattern


def long_needs(pivot: Pivot, needs: Needs) -> Needs:
    """A word that is listed for any tag is no reading of another."""
    listed_for = (name for each in needs.null_values if isinstance(each, dict) for name in each)
    words = {word for name in (pivot.values, *listed_for) for word in needs.codes(name)}
    keys = (pivot.names, *pivot.index)
    return Needs((pivot.values,), keys=keys, keep_all=False, null_values=(sorted(words),))


def after_pivot(source: Source) -> Source:
    """As it applies to the wide rows."""
    codes = source.null_values
    if isinstance(codes, dict) and source.pivot:
        codes = {name: own for name, own in codes.items() if name != source.pivot.values}
    return source.model_copy(update={"pivot": None, "null_values": codes})


def wide_schema(
    schemas: Sequence[pa.Schema],
    pivot: Pivot,
    needs: Needs,
    keys: Collection[str],
    title: str,
    previewed: bool = False,
) -> tuple[pa.Schema, list[str]]:
    """Every tag, with those that the job measures and no row has, as of a dead sensor. Also a
    warning for the latter. `keys` are the partition columns. A preview may have missed tags."""
    if not schemas:
        raise DataError(f"{title} has no readings to pivot. Check the path.")
    n_index = sum(name not in keys for name in pivot.index)
    index = list(schemas[-1])[:n_index]
    tags = {name for schema in schemas for name in schema.names[n_index:]}
    taken = {*pivot.index, *keys}
    if clashing := tags & taken:
        raise DataError(
            f"{title} has a tag `{min(clashing)}`, which is also a column of `pivot.index` or a "
            "partition key. Rename one."
        )
    wanted = {name for name in (*needs.numbers, *needs.computed) if not is_pattern(name)}
    absent = sorted(wanted - tags - taken)
    warnings = []
    if absent and not previewed:
        hint = nearest(absent[0], sorted(tags))
        if not (wanted & tags or any(map(is_pattern, needs.numbers))):
            raise DataError(f"{title} has no tag {listed(absent)} in `{pivot.names}`. {hint}")
        warnings.append(f"{title} has no tag {listed(absent)}, taken as missing values. {hint}")
    return pa.schema(
        [*index, *((name, pa.float64()) for name in sorted({*tags, *absent}))]
    ), warnings

"""The caller's Dask collections, a partition at a time, on the caller's own scheduler."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import dask
lazy from dask.dataframe import from_dask_array

from mahalpipe.sources.memory import is_array
lazy from mahalpipe.engine.cluster import active_client


def each_partition[T](collection: Any, keep: Callable[[Any], T]) -> list[T]:
    """What `keep` makes of each partition, in order. It runs on this machine, and the graph is
    computed once."""
    if is_array(collection):
        parts = list(collection.rechunk({1: -1}).to_delayed().ravel())
    else:
        parts = collection.to_delayed()
    if "distributed" in sys.modules and (client := active_client()):
        futures = client.compute(parts)[::-1]  # its workers may not see this machine's disk
        return [keep(futures.pop().result()) for _ in parts]
    return list(dask.compute(*map(dask.delayed(keep, pure=False), parts)))


def as_frame(array: Any, names: Sequence[str]) -> Any:
    """Indexed by row number."""
    if math.isnan(array.shape[0]):  # as after a mask
        array = array.copy().compute_chunk_sizes()
    return from_dask_array(array.rechunk({1: -1}), columns=list(names))


def mapped(frame: Any, change: Callable[[Any], Any]) -> Any:
    """Lazily. `change` is tried on no rows first, which gives the columns."""
    return frame.map_partitions(change, meta=change(frame._meta), enforce_metadata=False)

"""`map_reduce` over units on one Dask graph, in threads, in processes or on a cluster."""

from mahalpipe.engine.budget import Demand
from mahalpipe.engine.core import Engine
from mahalpipe.engine.progress import Progress

__all__ = ["Demand", "Engine", "Progress"]

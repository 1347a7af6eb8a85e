"""The `mahalpipe` command. Only this package prints."""

import ctypes
import gc
import os

lazy from mahalpipe.cli.commands import app

_M_ARENA_MAX = -8


def main() -> None:
    # Set before NumPy loads: the engine runs one BLAS thread per worker, so more would only idle.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if (os.uname().sysname, os.uname().machine) == ("Linux", "x86_64"):
        # Arrow's AVX-512 code unpacks dictionary indices more slowly than its AVX2 code does.
        os.environ.setdefault("ARROW_USER_SIMD_LEVEL", "AVX2")
        # Its usual allocator holds about 100 MB more.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "jemalloc")
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and "MALLOC_ARENA_MAX" not in os.environ:
        # With an arena each, glibc's threads would not reuse the memory that others have freed.
        mallopt(_M_ARENA_MAX, max((os.process_cpu_count() or 1) // 2, 1))
    # Otherwise pydantic reads the metadata of every installed package, looking for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # Imports make many objects and no garbage. Sweeping them, at the start and again at exit,
    # would be a tenth of a small job.
    gc.set_threshold(200_000)
    try:
        app(prog_name="mahalpipe")
    finally:
        gc.freeze()

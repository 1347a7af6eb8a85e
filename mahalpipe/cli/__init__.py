"""The `mahalpipe` command. Only this package prints."""

import os


def main() -> None:
    # Set before NumPy loads: the engine runs one BLAS thread per worker, so more would only idle.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from mahalpipe.cli.commands import app

    app(prog_name="mahalpipe")

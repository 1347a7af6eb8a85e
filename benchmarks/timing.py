"""Timing whole processes, and printing Markdown tables."""

import compileall
import json
import os
import platform
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil

import mahalpipe

from datasets import WORK

OUTPUT = WORK / "output"
COMMAND = [sys.executable, "-m", "mahalpipe"]
# A child's peak memory starts at its parent's, so a small process stands between.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(bool(status))
"""
# As pip does, but not for an editable install.
compileall.compile_dir(Path(mahalpipe.__file__).parent, quiet=1)


class Timing(NamedTuple):
    seconds: float
    megabytes: float  # the peak resident size of the largest process


def timed(command, fresh=OUTPUT, environment=None):
    """`fresh` is a folder to remove first."""
    if fresh:
        shutil.rmtree(fresh, ignore_errors=True)
    os.sync()  # so that no run pays for flushing the last
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    result = subprocess.run(
        launch, capture_output=True, text=True, env=os.environ | (environment or {})
    )
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stderr}")
    seconds, peak = result.stdout.split()[-2:]
    return Timing(float(seconds), float(peak) / 1e6)


def job_file(source, **keys):
    """The default job, with `keys` laid over each section."""
    job = {
        "input": {"path": str(source)},
        "features": ["x*"],
        "output": {"path": str(OUTPUT), "keep": ["id"]},
    }
    for key, value in keys.items():
        job[key] = job.get(key, {}) | value if isinstance(value, dict) else value
    (path := WORK / "job.yaml").write_text(json.dumps(job))
    return path


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def machine():
    cpu, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists():
        names = (
            line.partition(":")[2] for line in info.read_text().splitlines() if "model name" in line
        )
        cpu = next(names, cpu).strip()
    libraries = (
        "mahalpipe",
        "numpy",
        "scipy",
        "pyarrow",
        "polars",
        "dask",
        "prefect",
        "scikit-learn",
    )
    return (
        f"{os.cpu_count()} cores of {cpu}, "
        f"{psutil.virtual_memory().total / 1e9:.0f} GB, {platform.system()}; "
        f"Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in libraries)
    )

"""The peak memory of a real run, measured against what `check` projects."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from mahalpipe.engine.machine import available_bytes

from support import COMMAND, cli, gaussian, table

# A child's peak starts at its parent's, so a small process stands between.
LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def measured(job):
    """The finished run, and its peak resident size in bytes."""
    command = [sys.executable, "-S", "-c", LAUNCHER, *COMMAND, "run", str(job), "--quiet"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    return result, int(result.stdout.split()[-1])


def projected(job):
    return json.loads(cli("check", job, "--json").stdout)["projected_memory_bytes"]


def tall():
    return table(gaussian(1_000_000, 16), label=np.arange(1_000_000) % 4)


def wide():
    return table(gaussian(60_000, 400))


def long_text():
    return table(gaussian(200_000), note=random_text(200_000, 500))


JOBS = {
    "tall": (tall, {}),
    "classes": (tall, {"classify": {"label": "label"}}),
    "robust": (tall, {"model": {"estimator": "mcd"}}),
    "top": (tall, {"outliers": {"top": 500_000}}),
    "wide": (wide, {}),
    "long text": (long_text, {}),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_projection_is_above_the_peak_and_within_twice_it(site, name):
    make, keys = JOBS[name]
    site.split(make(), 2, compression="none", use_dictionary=False)
    job = site.job_file(engine={"workers": 2}, **keys)
    projection = projected(job)
    result, peak = measured(job)
    assert result.returncode == 0, result.stderr
    assert peak <= projection <= 2 * peak


def test_a_run_stays_under_a_limit_that_it_would_otherwise_pass(site):
    site.split(wide(), 4, compression="none", use_dictionary=False)
    free = measured(site.job_file(engine={"workers": 4}))[1]
    limit = projected(site.job_file(engine={"workers": 1})) + 1_000_000
    assert limit < free
    job = site.job_file(
        engine={"workers": 4, "memory": f"{limit // 1000}kB"}, output=site.root / "limited"
    )
    result, peak = measured(job)
    assert result.returncode == 0, result.stderr
    assert peak <= limit


def random_text(n_rows, length):
    letters = np.random.default_rng(0).integers(97, 123, (n_rows, length), dtype=np.uint8)
    return pa.array(letters.view(f"S{length}").ravel()).cast(pa.string())


def text_after_blanks(site):
    notes = pa.chunked_array([[""] * 300, *random_text(40_000, 8000).chunks])
    site.write(table(gaussian(len(notes)), note=notes), compression="none")
    return {}


def one_long_text_repeated(site):
    notes = pa.DictionaryArray.from_arrays([0] * 300 + [1] * 3700, ["", "x" * 200_000])
    site.write(table(gaussian(4000), note=notes), store_schema=False)
    return {}


def very_long_rows(site):
    site.write(table(gaussian(1500), note=random_text(1500, 200_000)), compression="none")
    return {}


def long_keys(site):
    site.write(table(gaussian(100_000), key=random_text(100_000, 500)), compression="none")
    return {"group_by": "key", "model": {"estimator": "identity"}}


def long_footer(site):
    site.write(gaussian(2000, 500), row_group_size=2)
    return {"features": ["x1", "x2"]}


@pytest.mark.parametrize(
    ("make", "refused"),
    [
        (text_after_blanks, False),
        (one_long_text_repeated, False),
        (very_long_rows, True),
        (long_keys, True),
        (long_footer, True),
    ],
)
def test_the_limit_holds_on_uneven_input(site, make, refused):
    result, peak = measured(site.job_file(engine={"memory": "400MB"}, **make(site)))
    assert peak < 400e6
    assert result.returncode == 2 * refused, result.stderr
    assert ("`engine.memory`" in result.stderr) == refused


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 10**9}),
        ("0::/a/b", {"a/memory.max": 10**9, "a/b/memory.max": "max"}),
        ("3:cpu:/x\n2:memory:/docker/x", {"memory/memory.limit_in_bytes": 10**9}),
    ],
)
def test_the_default_limit_is_the_containers(site, groups, files):
    site.write(groups, "self/cgroup", "proc")
    for name, limit in files.items():
        site.write(f"{limit}\n", name, "sys/fs/cgroup")
    assert available_bytes(site.root) == 10**9 < available_bytes(site.root / "elsewhere")

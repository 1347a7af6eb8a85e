"""The peak memory of a real run, measured against what `check` projects."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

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
    letters = np.random.default_rng(0).integers(97, 123, (200_000, 500), dtype=np.uint8)
    notes = pa.array(letters.view("S500").ravel()).cast(pa.string())
    return table(gaussian(200_000), note=notes)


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

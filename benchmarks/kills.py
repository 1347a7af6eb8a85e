"""SIGKILL runs at random moments while the input changes: python benchmarks/kills.py [KILLS]

After each kill no partial file may show and _SUCCESS must not lie. A run that is then left to
finish must equal a fresh one. Half the kills are aimed at the commit, which is brief.
"""

import random
import shutil
import subprocess
import sys
import time
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

import mahalpipe

from datasets import WORK, Shape, write_file
from timing import COMMAND, OUTPUT, job_file

SHAPE, LAKE, FRESH = Shape(1, 2_000, 4), WORK / "kills", WORK / "kills-fresh"


def scores(output):
    files = sorted(path for path in output.glob("scores/*/*"))
    return pa.concat_tables(pq.ParquetFile(file).read() for file in files) if files else None


def add_day(day):
    (folder := LAKE / f"day={day:04}").mkdir(parents=True)
    write_file(SHAPE, day, folder)


def wait_for(path, process):
    while not path.exists() and process.poll() is None:
        time.sleep(0.0002)


def main(wanted):
    for folder in (LAKE, OUTPUT):
        shutil.rmtree(folder, ignore_errors=True)
    for day in range(30):
        add_day(day)
    job, rng, landed = job_file(LAKE, output={"rescore": "all"}), random.Random(0), Counter()
    start = time.perf_counter()
    mahalpipe.run(job)
    duration, whole, day = time.perf_counter() - start, [scores(OUTPUT)], 30
    while landed.total() < wanted:
        add_day(day)
        shutil.rmtree(LAKE / f"day={day - 30:04}")
        day += 1
        mahalpipe.run(job, overrides=[f"output={FRESH}"], force=True)
        whole.append(scores(FRESH))

        (OUTPUT / "_state/lock-holder").unlink(missing_ok=True)
        with subprocess.Popen([*COMMAND, "run", job, "--quiet"]) as process:
            aimed = rng.random() < 0.5
            wait_for(OUTPUT / "_state" / ("journal.json" if aimed else "lock-holder"), process)
            time.sleep(rng.uniform(0, 0.008 if aimed else duration))
            process.kill()
        if process.returncode:
            landed["in a commit" if (OUTPUT / "_state/journal.json").exists() else "elsewhere"] += 1
        found = scores(OUTPUT)  # raises on a partial file
        if (OUTPUT / "scores/_SUCCESS").exists():
            assert found in whole
            assert found.schema.metadata[b"model_id"].decode() == mahalpipe.load(OUTPUT).model_id
        if (
            rng.random() < 0.6 or landed.total() == wanted
        ):  # otherwise the next run inherits the mess
            mahalpipe.run(job)
            assert scores(OUTPUT) == whole[-1]
            whole = whole[-1:]
    print(f"{landed.total()} kills ({dict(landed)}): no row lost or doubled, no partial file.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)

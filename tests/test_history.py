"""Under `rescore: new`, scores are deleted only on proof, and no alert is lost."""

import itertools
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import mahalpipe
from mahalpipe.cli.check import check_job
from mahalpipe.output import history
from mahalpipe.pipeline.alerting import listed_alerts
from mahalpipe.pipeline.stages import execute

from faults import Killed, failing_at
from support import Site, add_day, gaussian, snapshot, table, work

NEW = {"output": {"rescore": "new"}}


def test_under_new_compacted_and_late_files_give_each_row_once(site):
    (
        add_day(site, 1, "a.parquet", range(30)),
        add_day(site, 1, "b.parquet", range(30, 60)),
        add_day(site, 2),
    )
    site.run(output={"rescore": "new"})
    shutil.rmtree(site.input / "day=1")
    add_day(site, 1, "all.parquet", range(60))
    assert site.result(output={"rescore": "new"})["id"].to_pylist() == [
        *range(100, 160),
        *range(200, 300),
    ]
    add_day(site, 1, "late.parquet", range(60, 100))
    assert site.result(output={"rescore": "new"})["id"].to_pylist() == list(range(100, 300))
    assert site.summary["files"]["scored"] == 2
    assert not (site.output / "superseded").exists()
    site.result(output={"rescore": "new"}, outliers={"alpha": 0.5})
    assert site.warned("other settings", "--force")


def superseded_ids(site):
    files = sorted(site.output.glob("superseded/**/*.parquet"))
    return sorted(n for file in files for n in pq.ParquetFile(file).read()["id"].to_pylist())


def test_compaction_after_a_change_to_new_raises_no_warning(site):
    add_day(site, 1, "a.parquet", range(50)), add_day(site, 1, "b.parquet", range(50, 100))
    site.run()
    site.run(**NEW)
    shutil.rmtree(site.input / "day=1")
    add_day(site, 1, "all.parquet")
    assert site.run(**NEW)["warnings"] == []
    assert superseded_ids(site) == []


def test_under_new_a_late_file_for_an_expired_folder_loses_no_history(site):
    add_day(site, 1, rows=range(95)), add_day(site, 2)
    site.run(**NEW)
    shutil.rmtree(site.input / "day=1")
    site.run(**NEW)
    add_day(site, 1, "late.parquet", range(95, 100))
    assert site.result(**NEW)["id"].to_pylist() == list(range(195, 300))
    assert superseded_ids(site) == list(range(100, 195))
    assert site.warned("day=1/", "superseded/")
    site.run(force=True, output={"rescore": "all"})
    assert superseded_ids(site) == list(range(100, 195))


def test_under_new_a_folder_that_expires_file_by_file_loses_no_history(site):
    add_day(site, 1, "a.parquet", range(50)), add_day(site, 1, "b.parquet", range(50, 100))
    add_day(site, 2)
    keys = NEW | {"train": {"where": "day = 2"}}
    site.run(**keys)
    (site.input / "day=1/a.parquet").unlink()
    assert site.result(**keys)["id"].to_pylist() == list(range(150, 300))
    assert superseded_ids(site) == list(range(100, 150))


@pytest.mark.parametrize("sizes", [(50, 50), (20, 80)])
def test_under_new_a_rolling_folder_loses_no_history(site, sizes):
    add_day(site, 1, "a.parquet", range(sizes[0]))
    site.run(**NEW)
    (site.input / "day=1/a.parquet").unlink()
    add_day(site, 1, "b.parquet", range(sizes[0], 100))
    assert superseded_ids(site) == []
    kept = site.result(**NEW)["id"].to_pylist()
    assert superseded_ids(site) + kept == list(range(100, 200))


def test_under_new_a_file_that_grows_leaves_no_copies(site):
    for n_rows in (30, 60, 100):
        add_day(site, 1, rows=range(n_rows))
        assert len(site.result(**NEW)) == n_rows
    assert superseded_ids(site) == []


def test_under_new_a_file_may_grow_while_the_list_of_paths_does(site):
    def rows(ids):
        return table(gaussian(200)[ids], id=ids)

    site.write(rows(range(30)), "north/a.parquet")
    site.run(input=site.input / "north", **NEW)
    site.write(rows(range(60)), "north/a.parquet")
    site.write(rows(range(100, 150)), "south/a.parquet")
    scores = site.result(input={"path": [str(site.input / n) for n in ("north", "south")]}, **NEW)
    assert sorted(scores["id"].to_pylist()) == [*range(60), *range(100, 150)]


def test_under_new_a_setting_does_not_rescore_csv_history(site):
    site.write(table(gaussian(50), id=range(50)).to_pandas().to_csv(index=False), "d=1/a.csv")
    site.run(**NEW)
    site.result(features=["x", "y"], output={"rescore": "new", "keep": ["id"]})
    assert work(site.summary) == (1, 0) and site.warned("other settings")


def test_under_new_history_is_not_mixed_with_another_layout(site):
    path = site.write(gaussian(50))
    site.run(**NEW)
    (site.input / "d=1").mkdir()
    path.rename(site.input / "d=1/a.parquet")
    site.refuses("other keys.*new `output`", **NEW)


def test_under_new_a_fault_that_the_baseline_has_absorbed_stays_on_record(site):
    add_day(site, 1)
    site.write(table(gaussian(100, seed=2) + 9, id=range(200, 300)), "day=2/a.parquet")
    keys = {"output": {"rescore": "new", "rows": "outliers"}}
    assert site.run(train={"where": "day = 1"}, **keys)["outliers"] >= 100
    site.write(table(gaussian(1) + 9, id=[300]), "day=2/late.parquet")
    assert site.run(**keys)["outliers"] < 10
    assert superseded_ids(site) == list(range(200, 300))


def test_under_new_other_input_paths_neither_double_nor_lose_rows(site):
    for month in range(3):
        data = table(gaussian(100, seed=month), id=np.arange(100) + 100 * month)
        site.write(data, f"{month}/a.parquet")
    first, second, third = (str(site.input / str(month)) for month in range(3))
    site.run(input=first, **NEW)
    assert site.result(input={"path": [first, second]}, **NEW)["id"].to_pylist() == list(range(200))
    assert site.result(input=second, **NEW)["id"].to_pylist() == list(range(200))
    assert site.result(input=third, **NEW)["id"].to_pylist() == [*range(100), *range(200, 300)]
    assert superseded_ids(site) == list(range(100, 200))


def test_check_counts_only_new_folders_under_new(site):
    add_day(site, 1), add_day(site, 2)
    site.run(**NEW)
    add_day(site, 3)
    assert check_job(mahalpipe.load_job(site.job(**NEW)))["files_to_score"] == 1


def test_an_idle_day_is_not_taken_for_a_copy_of_an_expired_one(site):
    keys = {"train": str(site.write(gaussian(200), folder="train"))} | NEW
    idle = np.ones((50, 3))
    monday = site.write(idle, "monday.parquet")
    site.run(**keys)
    monday.unlink()
    site.write(np.ones((60, 3)), "tuesday.parquet")
    assert len(site.result(**keys)) == 110


def test_under_new_a_flat_folder_goes_file_by_file(site):
    data = table(gaussian(420), id=range(420))
    site.split(data[:400], 40)
    site.run(output={"rescore": "new"})
    (site.input / "part-000.parquet").unlink()
    site.write(data[400:], "zz.parquet")
    assert site.result(output={"rescore": "new"})["id"].to_pylist() == list(range(420))
    assert site.summary["files"]["scored"] == 1


@pytest.mark.parametrize("lost", ["_state/manifest.json", "_state"])
def test_history_survives_the_loss_of_the_manifest(site, lost):
    add_day(site, 1), add_day(site, 2)
    site.run(output={"rescore": "new"})
    shutil.rmtree(site.input / "day=1")
    (shutil.rmtree if lost == "_state" else Path.unlink)(site.output / lost)
    add_day(site, 3)
    assert site.result(output={"rescore": "new"})["id"].to_pylist() == list(range(100, 400))
    assert site.summary["files"]["scored"] == 1


@pytest.mark.parametrize("folder", ["", "day=1/"])
@pytest.mark.parametrize("ids", ["new", "repeated"])
def test_a_file_that_is_overwritten_nightly_loses_no_row(site, folder, ids):
    sizes = [1000, 1010, 990, 1020]
    for night, size in enumerate(sizes):
        numbers = np.arange(size) + 2000 * night * (ids == "new")
        site.write(table(gaussian(size, seed=night), id=numbers), f"{folder}latest.parquet")
        site.result(output={"rescore": "new", "keep": ["id"]})
    assert (len(site.scores()), len(superseded_ids(site))) == (1020, 3000)
    assert site.warned("superseded/")


def test_equal_readings_under_other_ids_are_other_rows(site):
    for ids in (["a", "b"], ["a", "c"]):
        site.write(table(gaussian(100), id=[f"{name}{n}" for name in ids for n in range(50)]))
        site.run(**NEW)
    assert len(superseded_ids(site)) == 100


@pytest.mark.parametrize("rows_at_once", [70, 10**6])
@pytest.mark.parametrize(("lost", "kept"), [(0, 0), (1, 50)])
def test_a_shuffled_compaction_is_proof_only_if_no_row_is_lost(
    site, monkeypatch, rows_at_once, lost, kept
):
    monkeypatch.setattr(history, "_ROWS_AT_ONCE", rows_at_once)
    times = pa.array(range(120), pa.timestamp("ms"))
    data = table(
        gaussian(120), id=range(120), note=["a", None, "b"] * 40, at=times, tags=[[1]] * 120
    )
    site.write(data[:50], "day=1/a.parquet"), site.write(data[50:100], "day=1/b.parquet")
    site.run(**NEW)
    shutil.rmtree(site.input)
    data = data.set_column(3, "id", data["id"].cast(pa.int32()))
    data = data.set_column(4, "note", data["note"].dictionary_encode())
    data = data.set_column(5, "at", times.cast(pa.timestamp("us"))).append_column(
        "added", pa.nulls(120, pa.int8())
    )
    site.write(
        data.take(np.random.default_rng(0).permutation(np.arange(lost, 120))), "day=1/c.parquet"
    )
    site.run(**NEW)
    assert superseded_ids(site) == list(range(kept))


def test_a_row_that_was_there_twice_must_be_there_twice(site):
    for rows in ([0, *range(50)], [*range(52)]):
        add_day(site, 0, rows=rows)
        site.run(**NEW)
    assert len(superseded_ids(site)) == 51


def test_compaction_outside_partition_folders_doubles_no_row(site):
    data = table(gaussian(300), id=range(300))
    site.split(data, 3)
    site.run(**NEW)
    shutil.rmtree(site.input)
    site.write(data[101:], "all.parquet")
    assert sorted(site.result(**NEW)["id"].to_pylist()) == [*range(100), *range(101, 300)]
    assert superseded_ids(site) == list(range(100, 200))


@pytest.mark.parametrize(("n_faulty", "shift"), [(1000, 9), (8, 7)])
def test_force_keeps_the_scores_of_a_fault_that_the_baseline_has_absorbed(site, n_faulty, shift):
    rows = gaussian(1000, seed=2)
    rows[:n_faulty] += shift
    site.write(table(gaussian(1000), id=range(-1000, 0)), "day=1/a.parquet")
    site.write(table(rows, id=range(1000)), "day=2/a.parquet")
    keys = NEW | {"train": {"window": {"partition": "day", "last": 1, "skip": 1}}}
    site.run(**keys)
    for day in (3, 4):
        site.write(
            table(
                gaussian(1000, seed=day) + shift * (np.arange(1000) % 2)[:, None], id=[-1] * 1000
            ),
            f"day={day}/a.parquet",
        )
    site.run(force=True, **keys)
    [kept] = site.output.glob("superseded/day=2/*")
    assert pq.ParquetFile(kept).read()["is_outlier"].to_numpy()[:n_faulty].all()
    assert not list(site.output.glob("superseded/day=1/*"))


@pytest.mark.parametrize("lost", ["_state/manifest.json", "_state"])
def test_quiet_days_are_not_scored_again_after_the_loss_of_the_manifest(site, lost):
    keys = {
        "output": {"rescore": "new", "rows": "outliers"},
        "outliers": {"distance": 8},
        "alerts": {"outlier_rate": 0.1},
        "train": {"window": {"partition": "day", "last": 1}},
    }
    add_day(site, 1), add_day(site, 2)
    site.run(**keys)
    site.write(table(gaussian(100) + 50, id=range(100)), "day=3/a.parquet")
    site.run(**keys)
    before = snapshot(site.output / "scores")
    (shutil.rmtree if lost == "_state" else Path.unlink)(site.output / lost)
    summary = site.run(**keys)
    assert (summary["alerts"], summary["rows"]["scored"]) == ([], 300)
    assert [*snapshot(site.output / "scores")] == [*before]


class Nights(RuleBasedStateMachine):
    """Whatever happens to the input and to the runs, every id that was ever published stays in the
    output, none is in scores/ twice, and every alert on record reaches a caller."""

    @initialize(partitioned=st.booleans(), rows=st.sampled_from(["all", "outliers"]))
    def start(self, partitioned, rows):
        self.site = Site(Path(tempfile.mkdtemp()))
        self.partitioned = partitioned
        self.keys = {
            "output": {"rescore": "new", "rows": rows, "keep": ["id"]},
            "outliers": {"alpha": 0.1},
            "alerts": {"outlier_rate": 0.12},
            "engine": {"workers": 1},
        }
        self.batches = itertools.count()
        self.published = set()
        self.told = set()
        self.add(9, "keep", 60)

    def teardown(self):
        if hasattr(self, "site"):
            self.run(False)
            shutil.rmtree(self.site.root)

    def files(self):
        return sorted(path for path in self.site.input.rglob("*.parquet") if path.stem != "keep")

    def ids(self, folder):
        files = (self.site.output / folder).rglob("*.parquet")
        return [n for file in files for n in pq.ParquetFile(file).read()["id"].to_pylist()]

    def new_rows(self, size):
        batch = next(self.batches)
        return table(gaussian(size, seed=batch) + batch % 3, id=np.arange(size) + 100 * batch)

    @rule(day=st.integers(0, 2), name=st.sampled_from("abc"), size=st.integers(20, 60))
    def add(self, day, name, size):
        """A new or late file, or one that is overwritten."""
        self.site.write(self.new_rows(size), f"{f'day={day}/' * self.partitioned}{name}.parquet")

    @precondition(lambda self: self.files())
    @rule(place=st.integers(0, 9), grow=st.booleans())
    def grow_or_expire(self, place, grow):
        path = self.files()[place % len(self.files())]
        rows = pq.ParquetFile(path).read()
        path.unlink()
        if grow:
            pq.write_table(pa.concat_tables([rows, self.new_rows(10)]), path)

    @precondition(lambda self: self.partitioned and self.files())
    @rule()
    def compact(self):
        parts = [path for path in self.files() if path.parent == self.files()[0].parent]
        whole = pa.concat_tables(pq.ParquetFile(path).read() for path in reversed(parts))
        for path in parts:
            path.unlink()
        pq.write_table(whole, parts[0].with_name("compacted.parquet"))

    @rule(force=st.booleans(), step=st.integers(0, 30), after=st.booleans())
    def killed_run(self, force, step, after):
        with failing_at(step, Killed(), after), suppress(Killed):
            self.told |= {alert["id"] for alert in execute(self.job(), "run", force)["alerts"]}

    def job(self):
        return mahalpipe.load_job(self.site.job(**self.keys))

    @rule(force=st.booleans())
    def run(self, force):
        summary = self.site.run(force=force, **self.keys)
        self.told |= {alert["id"] for alert in summary["alerts"]}
        assert self.told == {alert["id"] for alert in listed_alerts(str(self.site.output))}
        assert self.site.run(**self.keys)["alerts"] == []
        ids = self.ids("scores")
        assert len(ids) == len(set(ids))
        if self.keys["output"]["rows"] == "all":
            assert set(self.ids("../in")) <= set(ids)

    @invariant()
    def nothing_is_lost(self):
        if not (self.site.output / "_state/journal.json").exists():
            held = {*self.ids("scores"), *self.ids("superseded")}
            assert self.published <= held
            self.published = held


TestNights = Nights.TestCase
TestNights.settings = settings(max_examples=25, stateful_step_count=20)

"""Running again: what is redone, what is kept, and what is never trusted."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import mahalpipe
from mahalpipe.fitting import rows as training
from mahalpipe.pipeline import stages
from mahalpipe.pipeline.stages import execute
from mahalpipe.scoring import staging as scoring

from support import Site, add_day, gaussian, read_scores, snapshot, table, work


def days(site):
    return sorted(path.name for path in site.output.glob("scores/day=*"))


def fresh(site, **keys):
    with tempfile.TemporaryDirectory() as folder:
        summary = mahalpipe.run(site.job(**keys), overrides=[f"output={folder}"])
        names = sorted(str(path.relative_to(folder)) for path in Path(folder).glob("scores/**/*"))
        return summary, read_scores(folder), names


@pytest.mark.parametrize(("rescore", "scored"), [("all", 91), ("new", 1)])
def test_one_more_day_costs_one_day(site, rescore, scored):
    for day in range(90):
        add_day(site, day)
    assert work(site.run(output={"rescore": rescore})) == (90, 90)
    add_day(site, 90)
    summary = site.run(output={"rescore": rescore})
    assert work(summary) == (1, scored)
    assert summary["model_id"] == fresh(site)[0]["model_id"]
    assert summary["rows"]["scored"] == len(site.scores()) == 9100

    before = snapshot(site.output / "scores")
    assert work(site.run(output={"rescore": rescore})) == (0, 0)
    assert snapshot(site.output / "scores") == before


@pytest.mark.parametrize("frozen", ["path", "where"])
def test_a_frozen_model_scores_only_the_new_day(site, frozen):
    add_day(site, 1), add_day(site, 2)
    mahalpipe.fit(site.input, features="[xyz]").save(site.root / "m.json")
    keys = (
        {"model": {"path": str(site.root / "m.json")}}
        if frozen == "path"
        else {"train": {"where": "day < 3"}}
    )
    site.run(**keys)
    add_day(site, 3)
    summary = site.run(**keys)
    assert work(summary) == (0, 1)
    assert [each["partition"] for each in summary["partitions"]] == ["day=3"]
    assert summary["leading_outliers"] == fresh(site, **keys)[0]["leading_outliers"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"outliers": {"alpha": 0.2}}, (0, 2)),
        ({"model": {"estimator": "oas"}}, (0, 2)),
        ({"output": {"keep": ["id"]}}, (0, 2)),
        ({"features": ["x", "y"]}, (2, 2)),
        ({"input": {"null_values": [0]}}, (2, 2)),
        ({"output": {"report": True}}, (0, 0)),
        ({"engine": {"workers": 1}, "model": {"seed": 5}, "name": "other"}, (0, 0)),
        ({"force": True}, (2, 2)),
    ],
    ids=str,
)
def test_a_setting_invalidates_exactly_what_it_affects(site, keys, expected):
    add_day(site, 1), add_day(site, 2)
    site.run()
    assert work(site.run(**keys)) == expected


def test_a_classifier_refits_from_the_new_day_alone(site):
    for day in range(3):
        site.write(table(gaussian(99, seed=day), label=[0, 1, 2] * 33), f"day={day}/a.parquet")
        summary = site.run(classify={"label": "label"})
    assert work(summary) == (1, 3)
    assert summary["evaluation"]["rows"] == 297


def test_new_numerics_invalidate_everything(site, monkeypatch):
    add_day(site, 1)
    site.run()
    for module in (scoring, training):
        monkeypatch.setattr(module, "NUMERICS", 999)
    assert work(site.run()) == (1, 1)


@pytest.mark.parametrize(
    ("rescore", "force", "left"),
    [("all", False, 2), ("new", False, 5), ("new", True, 5), (None, True, 2)],
)
def test_expired_input_is_kept_or_removed_only_by_choice(site, rescore, force, left):
    for day in range(5):
        add_day(site, day)
    site.run()
    for day in range(3):
        shutil.rmtree(site.input / f"day={day}")
    before = snapshot(site.output)
    site.refuses("input is gone: day=0/, day=1/, day=2/.*rescore: all")
    assert snapshot(site.output) == before
    site.run(force=force, output={"rescore": rescore})
    assert (len(days(site)), len(site.scores())) == (left, 100 * left)
    shutil.rmtree(site.input)
    site.refuses("No files found", force=True, output={"rescore": "all"})


def test_partitions_have_one_order_everywhere(site):
    for day in (10, 9, 100):
        add_day(site, day)
    summary = site.run()
    assert [each["partition"] for each in summary["partitions"]] == ["day=9", "day=10", "day=100"]
    assert summary["training"]["last_partition"] == "day=100"
    assert site.model().score(site.input)["id"].is_sorted()


def test_a_file_gone_from_its_folder_needs_a_choice_too(site):
    add_day(site, 1, "a.parquet", range(50)), add_day(site, 1, "b.parquet", range(50, 100))
    site.run()
    (site.input / "day=1/b.parquet").unlink()
    site.refuses("input is gone: day=1/b.parquet")


def test_one_of_two_files_of_one_name_is_missed(site):
    add_day(site, 1, "x/a.parquet"), add_day(site, 1, "y/a.parquet")
    site.run()
    (site.input / "day=1/y/a.parquet").unlink()
    site.refuses("input is gone")


def test_a_warning_about_a_skipped_file_comes_and_goes_with_it(site):
    add_day(site, 1)
    site.run()
    stray = site.write(b"PK", "day=1/b.tar")
    site.result()
    assert site.warned("b.tar") and work(site.summary) == (0, 0)
    stray.unlink()
    assert site.run()["warnings"] == []


def test_a_fit_with_nothing_to_do_keeps_the_results_in_the_summary(site):
    add_day(site, 1)
    site.run()
    assert execute(mahalpipe.load_job(site.job()), "fit")["rows"]["scored"] == 100


@pytest.mark.parametrize(
    "pattern",
    [
        "_state/moments/*",
        "_state/tallies/*",
        "_state/csv/*",
        "_state/manifest.json",
        "model.json",
        "summary.json",
        "scores/*/*",
    ],
)
@pytest.mark.parametrize("damage", ["delete", "truncate", "alter"])
def test_damaged_state_is_rebuilt(site, pattern, damage):
    for day in range(3):
        site.write(
            table(gaussian(50, seed=day)).to_pandas().to_csv(index=False), f"day={day}/a.csv"
        )
        if day == 1:
            site.run()
    paths = list(site.output.glob(pattern))
    assert paths
    for path in paths:
        data = path.read_bytes()
        path.write_bytes(data[:-40] if damage == "truncate" else data.replace(b"1", b"2"))
        if damage == "delete":
            path.unlink()
    assert site.result() == fresh(site)[1]


def test_a_file_that_changes_during_the_run_fails_it_by_name(site, monkeypatch):
    add_day(site, 1)
    score = stages.score
    monkeypatch.setattr(
        stages, "score", lambda *given: add_day(site, 1, rows=range(50)) or score(*given)
    )
    with pytest.raises(mahalpipe.RunError, match=r"a\.parquet changed during the run"):
        site.run()
    assert not (site.output / "scores").exists()


class ChangingLake(RuleBasedStateMachine):
    """After any history of files and settings, the output is a fresh run's."""

    @initialize(partitioned=st.booleans())
    def start(self, partitioned):
        self.site, self.partitioned = Site(Path(tempfile.mkdtemp())), partitioned
        self.keys, self.written = {}, 0
        self.add(0, "keep")

    def teardown(self):
        if hasattr(self, "site"):
            shutil.rmtree(self.site.root)

    def files(self):
        return sorted(path for path in self.site.input.rglob("*.parquet") if path.stem != "keep")

    @rule(day=st.integers(0, 2), name=st.sampled_from("abc"))
    def add(self, day, name):
        """Or replace."""
        self.written += 1
        data = table(
            gaussian(40, seed=self.written), g=np.arange(40) % 2, batch=[self.written] * 40
        )
        self.site.write(data, f"{f'day={day}/' * self.partitioned}{name}.parquet")

    @precondition(lambda self: self.files())
    @rule(place=st.integers(0, 9))
    def delete(self, place):
        self.files()[place % len(self.files())].unlink()

    @precondition(lambda self: self.files())
    @rule()
    def compact(self):
        parts = [path for path in self.files() if path.parent == self.files()[0].parent]
        whole = pa.concat_tables(pq.ParquetFile(path).read() for path in parts)
        for path in parts:
            path.unlink()
        pq.write_table(whole, parts[0].with_name("compacted.parquet"))

    @rule(
        change=st.sampled_from(
            [
                *(
                    {"outliers": each}
                    for each in (
                        {"alpha": 0.2},
                        {"top": 7},
                        {"fdr": 0.9},
                        {"p_values": "empirical"},
                    )
                ),
                *({"model": {"estimator": name}} for name in ("sample", "ledoit_wolf")),
                *({"group_by": each} for each in (None, ["g"])),
                *({"train": each} for each in (None, {"where": "batch = 1"})),
                *(
                    {"output": each}
                    for each in ({"rows": "outliers"}, {"keep": ["g"], "extra": ["reasons"]})
                ),
                *({"features": each} for each in (["x", "y"], ["z", "x", "y"])),
            ]
        )
    )
    def change_a_setting(self, change):
        self.keys |= change

    @invariant()
    def equals_a_fresh_run(self):
        keys = self.keys | {"output": self.keys.get("output", {}) | {"rescore": "all"}}
        summary, (expected, scores, names) = self.site.run(**keys), fresh(self.site, **keys)
        output = self.site.output
        assert self.site.scores() == scores
        assert sorted(str(path.relative_to(output)) for path in output.glob("scores/**/*")) == names
        for key in ("model_id", "rows", "outliers", "leading_outliers", "warnings", "training"):
            assert summary[key] == expected[key]


TestChangingLake = ChangingLake.TestCase
TestChangingLake.settings = settings(max_examples=15, stateful_step_count=12)


def test_stages_out_of_turn_lose_nothing_and_mislead_no_later_run(site):
    add_day(site, 1)
    expected = site.result()
    job = mahalpipe.load_job(site.job())
    other = mahalpipe.fit(site.input, features=["x", "y"]).fitted

    def call(stage, *given):
        with stages.workspace_for(job) as workspace:
            return stage(*given, workspace)

    plan = call(stages.plan, job, "run", True)
    staged = call(stages.score, plan, other)
    with pytest.raises(mahalpipe.JobError, match="another model's"):
        call(stages.publish, plan, call(stages.fit, plan), staged)
    site.run()  # it has nothing to do, and clears the staging folder
    with pytest.raises(mahalpipe.RunError, match="Another run"):
        call(stages.publish, plan, other, staged)
    assert site.scores() == expected
    call(stages.publish, plan, other, call(stages.score, plan, other))
    assert site.result() == expected

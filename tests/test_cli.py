import json
import os
import pty
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import yaml
from typer.testing import CliRunner

import mahalpipe
from mahalpipe.cli.commands import app

from support import COMMAND, ROOT, B, cli, gaussian, snapshot, table


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def truncate(site):
    site.write(site.write(B, "b.parquet").read_bytes()[:-30], "b.parquet")


FAULTS = {
    "mistyped key": (None, {"outlier": {"alpha": 0.1}}, "Did you mean `outliers`"),
    "missing column": (None, {"features": ["x", "w"]}, "no column `w`"),
    "text column": (None, {"features": ["x", "name"]}, "`name` is text"),
    "truncated file": (truncate, {}, "b.parquet is truncated"),
    "no input files": (None, {"input": "nowhere"}, "No files found"),
    "too few rows": (None, {"input": {"where": "x + y > 0"}}, "too few rows: 1"),
    "output is the input": (None, {"output": "in"}, "overlaps"),
    "output inside the input": (None, {"output": "in/out"}, "overlaps"),
    "output around the input": (None, {"output": "."}, "overlaps"),
    "output linked to the input": (lambda site: site.output.symlink_to(site.input), {}, "overlaps"),
    "someone else's folder": (
        lambda site: site.write("{}", "model.json", "out"),
        {},
        "did not write: model.json",
    ),
    "too little memory": (None, {"engine": {"memory": "10MB"}}, "`engine.memory` is 10MB"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gives_exit_2_and_one_message_and_touches_nothing(site, fault):
    prepare, keys, message = FAULTS[fault]
    site.write(table(B, name=list("abcde")))
    if prepare:
        prepare(site)
    job = site.job_file(**keys)
    before = snapshot(site.root), sorted(site.root.rglob("*"))
    result = invoke("run", job, "--quiet")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert (snapshot(site.root), sorted(site.root.rglob("*"))) == before


def test_a_fault_leaves_an_earlier_result_as_it_was(site):
    site.result(B)
    site.write(B, "scores/mine.parquet", "out")
    before = snapshot(site.output)
    assert "scores/mine.parquet" in invoke("run", site.job_file()).stderr
    assert snapshot(site.output) == before


def test_the_command_prints_json_on_stdout_and_messages_on_stderr(tmp_path):
    result = cli("run", ROOT / "configs/diamonds.yaml", "--set", "output=o", "--json", cwd=tmp_path)
    assert result.returncode == 0
    assert json.loads(result.stdout) == json.loads((tmp_path / "o/summary.json").read_text())
    assert "Warning: 4.96% of the rows" in result.stderr


def test_a_terminal_gets_progress_bars(site):
    site.split(table(gaussian(1000)), 2)
    reader, writer = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    subprocess.run([*COMMAND, "run", site.job_file()], stderr=writer, check=True, env=environment)
    shown = os.read(reader, 1 << 16).decode()
    assert "Fitting" in shown and "rows/s" in shown


def test_a_plain_job_loads_no_library_that_it_does_not_need(site):
    site.split(table(gaussian(5000, 2), g=["a", "b"] * 2500, id=range(5000)), 2)
    code = "import sys, mahalpipe; mahalpipe.run(sys.argv[1]); print(*sys.modules)"
    job = site.job_file(group_by=["g"], output={"report": True, "extra": ["reasons"]})
    loaded = subprocess.check_output([sys.executable, "-c", code, job], text=True).split()
    assert not {"pandas", "polars", "scipy", "distributed", "prefect"} & set(loaded)


def test_score_uses_the_saved_model_and_refuses_a_job_that_has_moved_on(site):
    site.write(gaussian(100))
    job = site.job_file()
    assert "mahalpipe fit" in invoke("score", job).stderr
    fitted = json.loads(invoke("fit", job, "--json").stdout)
    assert not (site.output / "scores").exists()
    assert invoke("score", job, "--quiet").output == ""
    scores = site.scores()
    assert site.result(force=True) == scores
    assert site.summary["model_id"] == fitted["model_id"]
    for override in ("model.estimator=oas", "features=[x]", "train.where=x > 9"):
        assert "was fitted with" in invoke("score", job, "--set", override).stderr


def test_a_borrowed_model_brings_its_features_and_refuses_other_fit_settings(site):
    site.result(
        table(gaussian(100), g=np.arange(100) % 2), group_by=["g"], model={"estimator": "oas"}
    )
    expected, path = site.scores(), str(site.output / "model.json")
    site.output = site.root / "second"
    assert site.result(features=None, model={"path": path}) == expected
    site.refuses("`model.estimator` is sample", model={"path": path, "estimator": "sample"})
    site.refuses(
        "needs `classify`|need `classify`",
        model={"path": path},
        output={"extra": ["class_distances"]},
    )
    assert site.run(model={"path": path}, outliers={"p_values": "chi2"})["p_values"] == "chi2"


def test_an_alert_gives_exit_3_and_names_the_partition(site):
    for day in range(1, 91):
        site.write(gaussian(200, seed=day) + 50 * (day == 90), f"day={day}/a.parquet")
    job = site.job_file(
        train={"window": {"partition": "day", "last": 30, "skip": 1}}, alerts={"outlier_rate": 0.05}
    )
    result = invoke("run", job, "--quiet")
    assert result.exit_code == 3
    assert (
        result.output
        == "Alert: 100.00% of the rows in day=90 are outliers, above the limit of 5.00%: "
        "y too high.\n"
    )
    assert invoke("run", job).exit_code == 0


@pytest.mark.parametrize("name", ["my data.parquet", "data.csv"])
def test_what_init_prints_runs_unedited(site, name):
    rows = gaussian(40)
    others = {
        "userId": np.arange(40) * 7,
        "n": range(40),
        "label": [0, 1] * 20,
        "p_value": list("ab") * 20,
    }
    data = table(rows, ["no", "温度: #1", "a*"], empty=pa.nulls(40, pa.float64()), **others)
    path = site.write(data.to_pandas().to_csv() if name.endswith("csv") else data, name)
    printed = cli("init", path.name, cwd=site.input).stdout
    assert yaml.load(printed, yaml.BaseLoader)["features"] == ["no", "温度: #1", "a*"]
    (site.root / "job.yaml").write_text(printed)
    assert (
        json.loads(invoke("run", site.root / "job.yaml", "--json").stdout)["rows"]["scored"] == 40
    )


def test_init_takes_what_it_needs_to_read_a_csv_file_and_writes_it_down(site):
    lines = (f"{x},{'défaut' if n == 3 else y},{n}%\n" for n, (x, y) in enumerate(gaussian(20, 2)))
    path = site.write(("x,y,share\n" + "".join(lines)).encode("cp1252"), "a.csv")
    given = ["--set", "input.csv.encoding=cp1252"]
    assert "--set input.csv.encoding=VALUE" in invoke("init", path).stderr
    (site.root / "job.yaml").write_text(invoke("init", path, *given).stdout)
    summary = mahalpipe.run(site.root / "job.yaml", overrides=[f"output={site.output}"])
    assert (summary["features"], summary["rows"]["scored"]) == (["x", "y"], 20)


def test_check_refuses_a_cron_that_serve_would(site):
    site.write(B)
    job = site.job_file(output={"rescore": "new"}, schedule={"cron": "0 2 * *"})
    assert "schedule.cron" in cli("check", job).stderr


def test_another_tools_summary_does_not_make_its_folder_ours(site):
    site.write(B)
    site.write('{"model_id": "trees-7"}', "summary.json", "out")
    site.refuses("did not write: summary.json")


def test_check_says_what_is_up_to_date_and_writes_nothing(site):
    site.split(table(gaussian(100)), 2)
    job = site.job_file(output={"rescore": "new"}, model={"estimator": "mcd"})
    found = json.loads(invoke("check", job, "--json").stdout)
    assert (found["files"], found["rows"], found["passes"]) == (
        2,
        100,
        ["moments", "reweight", "score"],
    )
    assert not site.output.exists()
    invoke("run", job)
    before = snapshot(site.output)
    assert invoke("check", job).stdout.count("up to date") == 2
    site.write(gaussian(10), "z.parquet")
    assert json.loads(invoke("check", job, "--json").stdout)["up_to_date"] == {
        "model": False,
        "scores": False,
    }
    assert snapshot(site.output) == before


def test_inspect_and_compare_show_models_and_no_control_codes(site):
    site.result(table(B, ["x", "y\x1b[2J"]))
    shown = invoke("inspect", site.output).stdout
    assert "rank 2" in shown and "y\\x1b[2J" in shown
    assert (
        "between the means  0\n"
        in invoke("compare", site.output, site.output / "model.json").stdout
    )
    assert invoke("inspect", site.input / "a.parquet").exit_code == 2


def test_the_json_schema_accepts_the_shipped_jobs_and_no_unknown_key():
    import jsonschema  # comes with Prefect

    schema = json.loads(invoke("schema").stdout)
    for path in (ROOT / "configs").glob("*.yaml"):
        jsonschema.validate(job := yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(job | {"outliers": {"alhpa": 1}}, schema)

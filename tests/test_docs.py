"""The manual's examples run, and its reference is complete."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

import mahalpipe
from mahalpipe.job.schema import Extra
from mahalpipe.model.scores import Note

from support import ROOT, Site, cli, gaussian, read_scores, table

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [(language, text) for language, text in found if language in languages]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    for folder in ("configs", "data"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "configs").iterdir()))
def test_every_shipped_job_runs(clone, name):
    summary = mahalpipe.run(clone / "configs" / name)
    assert len(read_scores(summary["output"])) == summary["rows"]["scored"] > 0
    assert summary["model_id"] in Path(summary["output"], "report.html").read_text()


@pytest.mark.parametrize("name", ["cleaning.md", "classifying.md", "embeddings.md", "python.md"])
def test_the_commands_and_the_code_run(clone, name):
    examples, names = blocks(ROOT / "docs" / name, "sh", "python"), {}
    assert len(examples) > 2
    for language, text in examples:
        if language == "sh":
            subprocess.run(["bash", "-ec", text], check=True)
        else:
            exec(text, names)


@pytest.mark.parametrize(
    "text",
    [text for page in PAGES for _, text in blocks(page, "yaml")],
    ids=lambda text: text.split()[1],
)
def test_the_example_jobs_run(clone, monkeypatch, text):
    for day in range(1, 10):
        data = table(
            gaussian(60, seed=day), ["temp", "vibration_x", "vibration_y"], pump=[1, 2] * 30
        )
        Site(clone).write(data, f"readings/date=2026-01-0{day}/a.parquet", "lake")
    for name in ("S3_ENDPOINT", "S3_KEY", "S3_SECRET"):
        monkeypatch.setenv(name, "unused")
    (clone / "job.yaml").write_text(text.replace("s3://", ""))  # S3 itself has its own tests
    assert mahalpipe.run("job.yaml")["rows"]["scored"] > 0


def steady(text):
    """Without what depends on the machine or the day: ids, the clock, and notes on slow passes."""
    ids = r"\b[0-9a-f]{16}\b|\b[0-9a-f]{10}  \S+ \S+ UTC"
    return re.sub(ids + r"|in [\d.]+ s|(Fitting|Scoring): .*\n", "", text)


def test_the_readme_shows_the_real_output(clone):
    result = cli("run", "configs/odd_diamonds.yaml")
    assert steady(result.stdout + result.stderr) == steady(blocks(PAGES[0], "text")[0][1])


def test_the_monitoring_page_shows_the_real_output(clone):
    steps = [text for _, text in blocks(ROOT / "docs/monitoring.md", "sh", "text")]
    assert len(steps) > 6
    for commands, shown in zip(steps[::2], steps[1::2], strict=True):
        result = subprocess.run(["bash", "-ec", commands], capture_output=True, text=True)
        assert (result.returncode, steady(result.stderr + result.stdout)) == (0, steady(shown))


def test_the_pump_data_is_what_its_generator_writes(tmp_path):
    runpy.run_path(ROOT / "data/simulate_pumps.py")["write"](tmp_path)
    assert pq.read_table(tmp_path).equals(pq.read_table(ROOT / "data/pumps"))


def job_keys(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        yield from (
            job_keys(inner[0], f"{prefix}{name}.") if inner and name != "train" else [prefix + name]
        )


def test_the_reference_has_every_job_key_column_and_note():
    keys = (ROOT / "docs/job.md").read_text().partition("## Keys")[2].partition("\n## ")[0]
    documented = {
        key for line in keys.splitlines()[4:] for key in re.findall(r"`(.+?)`", line.split("|")[1])
    }
    assert set(job_keys(mahalpipe.Job)) == documented - {"input", "output", "model.pca", "time"}
    outputs = (ROOT / "docs/outputs.md").read_text()
    assert not [
        name
        for name in (*get_args(Extra), *list(Note.__members__)[1:])
        if f"`{name}`" not in outputs
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
        ]


def test_ci_runs_the_readmes_test_command():
    [command] = [text for _, text in blocks(PAGES[0], "sh") if "pytest" in text]
    assert command in (ROOT / ".ci/run").read_text()

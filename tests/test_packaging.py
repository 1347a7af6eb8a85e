import json
import os
import shutil
import subprocess
import sys
import zipfile

from support import ROOT


def test_the_wheel_holds_one_top_level_name_and_runs_a_job_outside_the_checkout(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for folder in ("mahalpipe", "flows", "tests"):
        shutil.copytree(ROOT / folder, source / folder)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True
    )
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(installed)
    assert [path.name for path in installed.iterdir() if path.suffix != ".dist-info"] == [
        "mahalpipe"
    ]
    assert (installed / "mahalpipe/py.typed").exists()

    code = (
        "import json, sys, mahalpipe as m;"
        "print(json.dumps([m.__file__, m.run(sys.argv[1], overrides=['output=o'])]))"
    )
    command = [sys.executable, "-c", code, ROOT / "configs/diamonds.yaml"]
    printed = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(installed)}
    )
    location, summary = json.loads(printed)
    assert location.startswith(str(installed))
    assert summary["outliers"] == 2677
    assert (tmp_path / "o/report.html").exists()

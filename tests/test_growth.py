"""The code takes additions as `docs/architecture.md` says that it does."""

import json
import os
import re
import shutil

import pytest
from numpy.testing import assert_allclose

import mahalpipe

from support import ROOT, cli, gaussian, table


@pytest.fixture
def package(tmp_path):
    """A copy of the package to edit, which `edited` then runs."""
    return shutil.copytree(ROOT / "mahalpipe", tmp_path / "edited/mahalpipe")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def edited(package, *arguments):
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    result = cli(*arguments, "--json", cwd=package.parent, env=environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_recipe_for_a_new_estimator(site, package):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    (package / "fitting/estimators/half.py").write_text(code)
    table_of_them = package / "fitting/estimators/__init__.py"
    edit(table_of_them, "import ", "import half, ")
    edit(table_of_them, "ESTIMATORS = {", 'ESTIMATORS = {"half": half.HALF,')
    edit(package / "job/schema.py", '"ledoit_wolf",', '"ledoit_wolf", "half",')

    rows = gaussian(4000)
    site.split(table(rows, g=[0, 1] * 2000), 2)
    job = site.job_file(model={"estimator": "half"}, group_by="g")
    assert edited(package, "check", job)["passes"] == ["moments", "halve", "score"]
    first = edited(package, "run", job)
    assert_allclose(site.model().mean[0], rows.mean(axis=0), atol=0.2)
    assert edited(package, "run", job)["files"]["read_for_fit"] == 0
    reseeded = edited(
        package, "run", job, "--set", "model.seed=1", "--set", "engine.scheduler=processes"
    )
    assert reseeded["model_id"] != first["model_id"]


def test_a_new_optional_field_leaves_saved_models_and_ids_alone(site, package):
    site.write(gaussian(100))
    before = site.run()["model_id"]
    field = "    pca: Pca | None = None\n"
    edit(package / "model/fitted.py", field, field + "    newcomer: Pca | None = None\n")
    assert edited(package, "inspect", site.output)["model_id"] == before
    assert edited(package, "run", site.job_file(), "--force")["model_id"] == before
    assert mahalpipe.load(site.output).model_id == before

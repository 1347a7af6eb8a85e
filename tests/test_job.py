import pytest

import mahalpipe
from mahalpipe import load_job

JOB = "input: data\nfeatures: [a, b]\noutput: out\n"


def load(tmp_path, text, *overrides):
    (tmp_path / "job.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_job(tmp_path / "job.yaml", overrides)


@pytest.mark.parametrize(
    "text",
    [
        JOB.replace("\n", "\r\n"),
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        "---\n" + JOB + "outliers:\n  # alpha: 0.5\n",
        JOB.replace("[a, b]", "\n- a\n- 'b'").replace("data", "{path: [./data/]}"),
    ],
)
def test_ways_of_saving_give_the_same_job(tmp_path, text):
    assert load(tmp_path, text).model_dump() == load(tmp_path, JOB).model_dump()


def test_yaml_does_not_guess_at_names_or_miss_numbers(tmp_path):
    text = JOB.replace("a, b", "no, on, 007, 1.10, 2024-01-01, 5") + "outliers: {alpha: 1e-3}\n"
    job = load(tmp_path, text, "output.report=no")
    assert job.features == ["no", "on", "007", "1.10", "2024-01-01", "5"]
    assert (job.outliers.alpha, job.output.report) == (0.001, False)


def test_paths_start_at_the_job_file_and_overrides_at_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    text = JOB.replace("out\n", "{path: out, keep: [id]}\n") + "outliers: {alpha: 0.1}\n"
    job = load(tmp_path, text, "output=o", "input.where=a > 1", "outliers.top=5")
    assert (job.input.path, job.output.path) == ([f"{tmp_path}/data"], f"{tmp_path}/here/o")
    assert (job.name, job.output.keep, job.outliers.rules) == ("job", ["id"], {"top": 5})
    assert load_job(job).model_dump() == job.model_dump()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            JOB + "outliers:\n  alhpa: 0.1\n",
            "line 5: unknown key `outliers.alhpa`. Did you mean `alpha`",
        ),
        (JOB.replace("features", "Featuers"), "line 2: .*Did you mean `features`"),
        (JOB + "alpha: 0.1\n", "line 4: .*belongs under `outliers`"),
        (JOB + "outliers:\n  alpha: 5\n", "line 5: `outliers.alpha` is 5: expected less than 1"),
        (JOB + "outliers:\n  alpha: 0,01\n", "line 5: `outliers.alpha` is '0,01'"),
        (JOB + "outliers: {alpha: 0.1, top: 5}\n", "Keep one"),
        (JOB + "model: {estimator: robust}\n", "expected 'auto', 'sample', 'mcd'"),
        (JOB + "engine: {memory: 500}\n", "such as 512MB"),
        (JOB + "schedule: {cron: '0 2 * * *'}\n", "must set `output.rescore`"),
        (JOB + "classify: {method: svm}\n", "`classify.label` is missing"),
        (JOB + "output: other\n", "line 4: `output` is already set on line 3"),
        (JOB + "outliers:\n\talpha: 0.1\n", "line 5: not valid YAML.*not tabs"),
        (JOB.replace("[a, b]", "[*_temp]"), "put quotes around"),
        (JOB.replace("data", "${NOT_SET_ANYWHERE}"), "not set in the environment"),
        (
            JOB.replace("data", "s3://key:pass/word@bucket/x"),
            "^(?!.*word@).*under `storage_options`",
        ),
        (JOB.replace("data", "!!python/object/apply:os.getcwd []"), "not valid YAML"),
        (JOB.replace("output: out\n", ""), "`output` is missing"),
        ((JOB + "name: é\n").encode("cp1252"), "Save it as UTF-8"),
        ("", "is not a job"),
        pytest.param(BOMB, "aliases", id="aliases"),
        pytest.param("a: &a [*a]", "aliases", id="endless"),
        pytest.param("a: " + "[" * 100_000, "nesting", id="nesting"),
        pytest.param("#" * 9_000_000, "8 MB limit", id="size"),
        pytest.param(
            JOB.replace("a, b", ", ".join(f"f{n}" for n in range(5001))),
            "at most 5000",
            id="features",
        ),
    ],
)
def test_a_faulty_job_is_refused_by_line_and_cause(tmp_path, text, message):
    with pytest.raises(mahalpipe.JobError, match=message):
        load(tmp_path, text)


def test_a_mistyped_override_is_refused(tmp_path):
    with pytest.raises(mahalpipe.JobError, match=r"--set: unknown key `model\.sed`"):
        load(tmp_path, JOB, "model.sed=1")


def test_a_file_url_is_a_path_unless_it_names_a_host(site):
    site.write("x,y\n1,2\n2,1\n3,5\n4,4\n", "a.csv")
    assert site.run(input=f"file://{site.input}")["rows"]["scored"] == 4
    site.refuses("file:// is not a path", input="file://host/in")

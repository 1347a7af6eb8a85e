"""Tables as instruments and tools export them, through `init` and then `run`."""

import bz2
import gzip
import io
import json
import lzma
import random
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pytest
import yaml
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import mahalpipe
from mahalpipe.cli.commands import app

from support import gaussian, oracle, squared, table

ROWS = gaussian(40).round(3)


def lines(form, rows=ROWS):
    return "".join(
        form.format(*row, n=n + 1, odd=2 * n + n % 2) + "\n" for n, row in enumerate(rows)
    )


CLEAN = "x,y,z\n" + lines("{},{},{}")


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def feather():
    pyarrow.feather.write_feather(table(ROWS), buffer := io.BytesIO(), chunksize=7)
    return buffer.getvalue()


JSON_LINES = lines('{{"x": {}, "y": {}, "z": {}, "tag": "a"}}')
SHEET = [["Plant 7"], [], ["x", "y", "z"], ["m", "s", "kg"], *ROWS.tolist()]
EXPORTS = {
    "no header.csv": lines("{},{},{}"),
    "no header with text.data": lines("2026-01-01 00:{n:02},{},{},{},ok"),
    "numbered header.csv": "0,1,2\n" + lines("{},{},{}"),
    "wavelengths.csv": "400.5,410.5,420.5\n" + lines("{},{},{}"),
    "units.csv": "t,x,y,z\n,degC,1/min,%\n,Avg,Avg,Max\n" + lines("00:{n:02},{},{},{}"),
    "columns.txt": "  x     y \t z\n" + lines("{:9} {:9}\t{:9}  "),
    "comment header.dat": "# x y z\n" + lines("{} {} {}"),
    "bare columns.001": lines(" {}  {}  {}"),
    "from r.txt": '"x" "y" "z" "a b"\n' + lines('"r {n}" {} {} {} "c d"'),
    "row names.csv": '"x","y","z"\n' + lines('"{n}",{},{},{}'),
    "closing separator.csv": "x;y;z\n" + lines("{};{};{};"),
    "closed header.csv": "x,y,z,\n" + lines("{},{},{}"),
    "padded quotes.csv": "x, y, z\n" + lines('{}, "{}", "{}" '),
    "decimal commas.csv": lines("{};{};{}").replace(".", ","),
    "spaced decimal commas.txt": "x y z\n" + lines("{} {} {}").replace(".", ","),
    "preamble.csv": "lat,lon,zone\n52.5,13.4,GMT\n\n" + CLEAN,
    "unused comment.lvm": "x\ty\tz\tComment\n" + lines("{}\t{}\t{}"),
    "zero padded.csv": "x,y,z\n" + lines("{:08.3f},{},{}"),
    "index.csv": ",x,y,z\n" + lines("{odd},{},{},{}"),
    "truth.csv": "x,y,z,is_fraud,Anomaly\n" + lines("{},{},{},0,1.0"),
    "a.csv.gz": gzip.compress(CLEAN.encode()),
    "a.txt.bz2": bz2.compress(CLEAN.replace(",", " ").encode()),
    "a.csv.xz": lzma.compress(CLEAN.encode()),
    "a.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "a.zip": zipped(**{"a.csv": CLEAN, "__MACOSX/._a.csv": "?"}),
    "a.xlsx": workbook(notes=[["see data"]], data=SHEET),
    "a.jsonl": JSON_LINES,
    "a.ndjson.gz": gzip.compress(JSON_LINES.encode()),
    "a.feather": feather(),
}


def init(site, path, *arguments):
    result = CliRunner().invoke(app, ["init", str(path), *arguments])
    (site.root / "job.yaml").write_text(result.stdout)
    return result


def init_and_run(site, path):
    result = init(site, path)
    assert result.exit_code == 0, result.stderr
    overrides = [f"output={site.output}", "model.estimator=sample"]
    site.summary = mahalpipe.run(site.root / "job.yaml", overrides=overrides)
    return yaml.safe_load(result.stdout)


@pytest.mark.parametrize("name", EXPORTS)
def test_each_export_gives_the_clean_distances(site, name):
    init_and_run(site, site.write(EXPORTS[name], name).parent)
    assert_allclose(squared(site.scores()), oracle(ROWS))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("no header.csv", "header", False),
        ("units.csv", "skip_rows", 2),
        ("a.xlsx", "sheet", "data"),
    ],
)
def test_a_run_guesses_nothing_and_names_the_key(site, name, key, value):
    site.write(EXPORTS[name], name)
    site.refuses(f"`csv.{key}", features=["*"])
    stated = {key: value} | ({"skip_rows": 1} if key == "sheet" else {})
    assert len(site.result(features=["*"], input={"csv": stated})) == 40


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.h5", b"\x89HDF\r\n", "in HDF5 format"),
        ("a.db", b"SQLite format 3\0", "in SQLite format"),
        ("a.zip", zipped(a=CLEAN, b=CLEAN), r"holds 2 files \(a, b\)"),
        ("a.zip", zipped(a=CLEAN)[:-30], "damaged or cut short"),
        ("a.xlsx", b"\xd0\xcf", "no workbook"),
        ("a.jsonl", JSON_LINES + '{"x": "high"}', "changed from number to string"),
        ("a.csv", f"x,y,z\n1,2,3\n1,2,{'a' * 5_000_000}\n", "line 3: the row is longer"),
        ("a.csv", 'x,y\n"1,2","1,435"\n2,801\n', "column `y`: '1,435' could be"),
        ("a.csv", "x\ty\n1,2\t1,435\n2\t801\n", "column `y`: '1,435' could be"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_not_read_is_named(site, name, contents, message):
    site.write(contents, name)
    site.refuses(message)


def test_notes_beside_a_table_are_skipped_by_name(site):
    site.write(EXPORTS["columns.txt"], "a.dat")
    site.write("About these readings", "readme.txt")
    assert len(site.result()) == 40
    assert site.warned("Skipped", "readme.txt")


def test_a_json_field_may_widen_or_appear_after_the_first_block(site, monkeypatch):
    monkeypatch.setattr("mahalpipe.formats.files.exports._BLOCK_BYTES", 50)
    rows = [{"x": n, "y": n * n} for n in range(20)] + [{"x": 0.5, "y": 3, "late": "a"}]
    site.write("\n".join(map(json.dumps, rows)), "a.jsonl")
    scores = site.result()
    assert scores.select(["x", "late"]).to_pylist()[-1] == {"x": 0.5, "late": "a"}


def test_padded_text_is_one_value(site):
    sites = ["north", " north ", ' "north"', "test", " test"] * 8
    site.write(
        "x,y,z,site\n" + "".join(map("{},{}\n".format, CLEAN.split()[1:], sites, strict=False)),
        "a.csv",
    )
    scores = site.result(group_by="site", input={"where": "site <> 'test'"})
    assert scores["site"].to_pylist() == ["north"] * 24


def test_one_message_lists_every_status_word_and_init_states_them(site):
    path = site.write(
        CLEAN + "?,1,1\n1,Bad Input,1\n" + lines("{},{},{}") + "1,1,I/O off\n", "a.csv"
    )
    site.refuses(r'`null_values`: \["\?", "Bad Input", "I/O off"\]')
    assert init_and_run(site, path)["input"]["null_values"] == ["?", "Bad Input", "I/O off"]
    assert site.summary["notes"] == {"partial": 3}


def test_init_states_codes_and_the_order_of_dates(site):
    rows = gaussian(60)
    rows[::6, 0] = -200
    rows[5:, 2] = -200
    days = [f"01/{day % 28 + 1:02}/2026" for day in range(60)]
    job = init_and_run(site, site.write(table(rows, day=days)))
    assert job["input"]["null_values"] == {"x": [-200]}
    assert job["input"]["csv"] == {"date_format": "%m/%d/%Y"}
    assert job["features"] == ["x", "y"]


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_exclude_keeps_columns_from_patterns_only(site, name):
    data = table(ROWS, id=range(40), raw_a=["1", "2", "3", "4x"] * 10, raw_b=ROWS[::-1, 0])
    site.write(data if name == "a.parquet" else data.to_pandas().to_csv(index=False), name)
    assert site.run(features=["*"], exclude=["id", "raw_*"])["features"] == [*"xyz"]
    assert "id" in site.scores().column_names
    assert site.run(features=["raw_b", "*"], exclude=["id", "raw_*"])["features"][0] == "raw_b"
    site.refuses("no column `idd`, which `exclude` names", features=["[xy]"], exclude=["idd"])


def test_python_leaves_out_what_init_would_and_says_so():
    data = table(ROWS, user_id=np.arange(40) * 7, anomaly=[0, 1] * 20, heat_index=ROWS[::-1, 0])
    with pytest.warns(mahalpipe.DataWarning, match=r"user_id \(looks like an id\), anomaly"):
        assert mahalpipe.fit(data, exclude="z").features == ["x", "y", "heat_index"]
    assert len(mahalpipe.fit(data, features="*").features) == 6


@pytest.mark.parametrize("seed", range(4))
def test_mangled_text_gives_a_result_or_exit_2(site, seed):
    draw = random.Random(seed)
    texts = [text for name, text in EXPORTS.items() if isinstance(text, str) and "json" not in name]
    pieces = [*',;\t "\n\r.-e#|\0é', "1e999", "nan", "\n\n", '""', "1,234", "x", "9" * 400, "*"]
    codes = set()
    for _ in range(40):
        text = draw.choice(texts)[: draw.choice([3, 30, 200, 5000])]
        for _ in range(draw.randrange(5)):
            at = draw.randrange(min(len(text), draw.choice([20, 5000])) + 1)
            text = text[:at] + draw.choice(pieces) + text[at + draw.randrange(3) :]
        result = init(site, site.write(text, "a.txt"))
        if result.exit_code == 0:
            arguments = ["--set", f"output={site.output}", "--set", "output.report=false"]
            result = CliRunner().invoke(app, ["run", str(site.root / "job.yaml"), *arguments])
        assert result.exit_code in (0, 2), (text, result.stderr)
        codes.add(result.exit_code)
    assert codes == {0, 2}

"""CSV as spreadsheets and people save it: the clean file's result, or an error with the cause."""

import gzip
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mahalpipe

from support import gaussian, oracle, squared

CLEAN = "code,name,n,temp,flow rate\n" + "".join(
    f"{place:03},{name},{place},{temp},{flow}\n"
    for place, (name, temp, flow) in enumerate(
        [
            ("é", 1.5, 1200.25),
            ("NA", -2.25, 900),
            ("c", 3, 1500.5),
            ("d", 0.125, 700),
            ("e", 7, 800.75),
        ]
    )
)
ROWS = np.array([[1.5, 1200.25], [-2.25, 900], [3, 1500.5], [0.125, 700], [7, 800.75]])
FEATURES = ["temp", "flow rate"]
HEADER, BODY = CLEAN.split("\n", 1)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")

SAME_RESULT = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "byte-order mark": "\ufeff" + CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "decimal commas with grouping": EUROPEAN.replace("1200,25", "1.200,25"),
    "grouping": CLEAN.replace("1200.25", '"1,200.25"').replace("1500.5", "1\u00a0500.5"),
    "separator hint": "sep=;\n" + EUROPEAN,
    "title rows": 'Plant 7, "temp" log\n\nExported today,,,,\n,,,,\n' + CLEAN,
    "title rows with crlf": ("Report\n\n" + CLEAN).replace("\n", "\r\n"),
    "blank rows": f"\n{HEADER}\n\n,,,,\n{BODY}  \n,,\n\n",
    "header case and spaces": "code,name,n, TEMP ,Flow  Rate\n" + BODY,
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "padded numbers": CLEAN.replace(",1.5,", ", 1.5 ,")
    .replace("-2.25", "\u22122.25")
    .replace(",7,", ",+7e0,"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("kind", SAME_RESULT)
def test_each_way_of_saving_gives_the_clean_result(site, kind):
    site.write(SAME_RESULT[kind], "a.csv")
    scores = site.result(features=FEATURES)
    assert_allclose(squared(scores), oracle(ROWS))
    assert scores.column_names[:6] == ["code", "name", "n", *FEATURES, "mahalanobis"]
    assert scores.select([0, 1, 2]).slice(0, 2).to_pydict() == {
        "code": ["000", "001"],
        "name": ["é", "NA"],
        "n": [0, 1],
    }


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "gbk"])
def test_another_encoding_is_one_setting_that_the_error_names(site, encoding):
    site.write(gzip.compress(CLEAN.encode(encoding)), "a.csv.gz")
    site.refuses("csv.encoding", features=FEATURES)
    assert (
        site.result(features=FEATURES, input={"csv": {"encoding": encoding}})["name"][0].as_py()
        == "é"
    )


@pytest.mark.parametrize("marker", ["", "NA", "n/a", " null ", "#N/A", "NaN", "offline"])
def test_markers_are_missing_values(site, textbook, marker):
    site.write(f"{CLEAN}005,f,5,{marker},1\n", "a.csv")
    assert (
        site.result(features=FEATURES, input={"null_values": ["offline"]})["score_note"][5].as_py()
        == "missing"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f"Title\n\n{CLEAN}\n005,f,5,warm,1\n",
            r"a.csv, line 10, column `temp`: 'warm' is not a number",
        ),
        (
            CLEAN.replace("900", '"1,234"'),
            r"line 3, column `flow rate`: '1,234' could be.*csv.decimal",
        ),
        (EUROPEAN.replace("900", "1.234"), r"line 3, column `flow rate`: '1.234' could be"),
        ("temp;flow rate\n1;1.234\n2;2.500\n", r"line 2, column `flow rate`: '1.234' could be"),
        (CLEAN.replace("900", '"9,5"'), r"line 3, column `flow rate`: '9,5' is not a number"),
        (CLEAN.replace("900", "12%"), "'12%' is not a number"),
        (CLEAN + "Total,,10,9.375,5101.5\n", "line 7: this row holds the totals"),
        (CLEAN + ",Sum,,9.375,\n,Max,,7,\n,Min,,-2.25,\n", "line 7: this row holds the totals"),
        (CLEAN + ",Max,,7,\n,Total:,,9.375,5101.5\n", "line 8: this row holds the totals"),
        (CLEAN + ",Average,,1.875,1020.3\n", "line 7: this row holds the totals or the averages"),
        (CLEAN + ",Mean:,,1.9,\n", "line 7: this row holds"),
        (CLEAN + ",Total,,9.375,\n" + ",Max,,7,\n" * 5, "line 7: this row holds"),
        (CLEAN + "Total,5\n", "line 7: 2 cells, but the header has 5"),
        (CLEAN.replace("c,2", "c,d,2"), "line 4: 6 cells"),
        ('temp,flow rate,note\n1,2,a\n3,1,"open\n4,4,b\n', "line 3: a quote is not closed"),
        (CLEAN + CLEAN, "line 7, column `temp`"),
        (CLEAN.replace("name", "temp"), "two columns are named `temp`"),
        (BODY, "no header row"),
        (HEADER, "no rows"),
        ("", "is empty"),
    ],
)
def test_what_cannot_be_read_safely_is_refused_by_place_and_cause(site, text, message):
    site.write(text, "a.csv")
    site.refuses(message, features=FEATURES)
    assert not site.output.exists()


@pytest.mark.parametrize(("decimal", "value"), [(".", 1234), (",", 1.234)])
def test_a_stated_decimal_mark_settles_an_ambiguous_number(site, decimal, value):
    site.write("x;y\n1;1,234\n2;5\n4;1\n9;3\n", "a.csv")
    assert site.result(input={"csv": {"decimal": decimal}})["y"][0].as_py() == value


def test_a_cut_gzip_file_is_refused(site):
    site.write(gzip.compress(CLEAN.encode())[:-20], "a.csv.gz")
    site.refuses("a.csv.gz is damaged or cut short", features=FEATURES)


def test_a_carried_column_is_typed_only_if_every_file_allows_it(site):
    site.write("x,y,a,b,c,d\n1,2,1,1,0.5,1.10\n2,1,2,NA,2.0,1.1\n", "a.csv")
    site.write("x,y,a,b,c,d\n4,4,007,3,1,2\n0,3,4,4,,3\n", "b.csv")
    assert site.result().select([*"abcd"]).to_pydict() == {
        "a": ["1", "2", "007", "4"],
        "b": [1, None, 3, 4],
        "c": [0.5, 2, 1, None],
        "d": ["1.10", "1.1", "2", "3"],
    }


def test_a_file_of_many_blocks_is_converted_once_and_faults_keep_their_line(site):
    rows = gaussian(60_000)
    text = "x,y,z,note\n" + "".join(f'{x},{y},{z},"two\nlines"\n' for x, y, z in rows)
    site.write(text, "a.csv")
    assert_allclose(squared(site.result(input={"where": "x < 99.5"})), oracle(rows), rtol=1e-9)
    [copy] = site.output.glob("_state/csv/*.parquet")
    written = copy.stat().st_mtime_ns
    site.run(input={"where": "x < 99.5"}, outliers={"alpha": 0.5})
    assert copy.stat().st_mtime_ns == written
    site.write(text + "1,oops,1,a\n", "a.csv")
    site.refuses("line 120002, column `y`")


def test_a_word_that_only_starts_like_a_total_is_data(site):
    site.write("season,x,y\nwinter,1,2\nspring,0,5\nautumn,0,1\nsummer,1,7\n", "a.csv")
    assert len(site.result()) == 4


@pytest.mark.parametrize("stray", ["NA", "ERR"])
def test_stray_text_under_a_header_of_numbers_is_not_the_header(site, textbook, stray):
    lines = [f"s{n},{x},{stray if n == 40 else y}" for n, (x, y) in enumerate(gaussian(60, 2))]
    site.write("\n".join(["sample,400,410", *lines]), "a.csv")
    summary = site.run(features=["*"], input={"null_values": ["ERR"]})
    assert (summary["features"], summary["rows"]["scored"]) == (["400", "410"], 59)


def test_a_pattern_does_not_take_the_first_row_of_data_for_a_header(site):
    site.write("".join(f"s{n},{x},{y}\n" for n, (x, y) in enumerate(gaussian(60, 2))), "a.csv")
    site.refuses("line 1: .* look like values, not names", features=["*"])


@pytest.mark.parametrize("cells", [["-", "-", "-", "4"], ["1%", "2.5%", "3%", "4%"]])
def test_a_pattern_does_not_pass_over_a_column_of_dressed_up_numbers(site, cells):
    site.write("x,y\n" + "".join(f"{n * n},{cell}\n" for n, cell in enumerate(cells)), "a.csv")
    site.refuses("line 2, column `y`")


def test_a_column_in_where_keeps_its_integers_and_reads_its_decimals(site):
    ids = [1234567890123456780 + n for n in range(6)]
    amounts = ["1,50", "NA", "2", "3,25", "4", "1.000,5"]
    lines = (f"{ids[n]};{amounts[n]};{n * n},5;{n % 3}\n" for n in range(6))
    site.write("id;amount;x;y\n" + "".join(lines), "a.csv")
    scores = site.result(input={"where": f"id <> {ids[2]} AND amount > 1.25"})
    assert scores["id"].to_pylist() == [ids[0], *ids[3:]]
    assert scores["amount"].to_pylist() == [1.5, 3.25, 4, 1000.5]


@pytest.mark.parametrize("excluded", ["5.50", "NA"])
def test_a_code_for_the_features_never_reaches_a_column_in_where(site, excluded):
    site.write(f"x,y,q\n1,2,-9999\n2,1,1\n4,4,1\n0,3,1\n7,7,{excluded}\n", "a.csv")
    assert len(site.result(input={"where": "q < 2", "null_values": [-9999]})) == 4


@pytest.mark.parametrize(
    ("codes", "classes"), [(None, ["High", "None"]), ({"risk": []}, ["High", "NA", "None"])]
)
def test_labels_that_look_like_markers(site, codes, classes):
    labels = ["None", "High", "NA", ""] * 10
    lines = (f"{x},{y},{label}\n" for (x, y), label in zip(gaussian(40, 2), labels, strict=True))
    site.write("x,y,risk\n" + "".join(lines), "a.csv")
    site.result(classify={"label": "risk"}, input={"null_values": codes})
    assert list(site.summary["classes"]) == classes
    assert site.warned("10 CSV labels") == (codes is None)


def test_a_saved_models_codes_apply_beside_the_jobs(site):
    site.write(f"{CLEAN}005,f,5,ERR,1\n", "a.csv")
    mahalpipe.fit(site.input, features=FEATURES, input={"null_values": ["ERR"]}).save(
        path := site.root / "model.json"
    )
    site.write(f"{CLEAN}005,f,5,ERR,1\n006,g,6,off,1\n", "a.csv")
    summary = site.run(features=None, model={"path": str(path)}, input={"null_values": ["off"]})
    assert summary["notes"] == {"partial": 2}


def test_files_of_one_name_size_and_time_are_told_apart(site):
    def write(first, folder):
        text = f"x,y\n{first},2\n2,1\n4,4\n0,3\n"
        os.utime(site.write(text, "d.csv", folder), ns=(0, 1))

    write(2, "train"), write(6, "in")
    site.run(train=str(site.root / "train"))
    assert site.model().mean[0] == 2
    write(6, "train")
    site.run(train=str(site.root / "train"))
    assert site.model().mean[0] == 3


def test_totals_are_found_in_columns_that_only_expressions_use(site):
    site.write(CLEAN + "Total,,10,9.375,5101.5\n", "a.csv")
    site.refuses("line 7: this row holds the totals", features=[{"a": "temp"}, {"b": "n * n"}])


def test_a_pattern_passes_over_dates_with_points(site):
    site.write("day;x;y\n" + "".join(f"0{n}.03.2026;{n},5;{n * n}\n" for n in range(1, 6)), "a.csv")
    assert site.run(features=["*"])["features"] == ["x", "y"]


def test_a_text_cell_rewritten_at_the_same_size_and_time_is_noticed(site):
    for name in "bc":
        os.utime(site.write(f"x,y,n\n1,2,a\n2,1,a\n4,4,a\n0,3,{name}\n", "a.csv"), ns=(0, 1))
        assert site.result()["n"][3].as_py() == name


def test_a_category_called_average_is_data(site):
    lines = (
        f"{['Good', 'Average'][n % 2]},{x / 99},{y / 99}\n"
        for n, (x, y) in enumerate(gaussian(40, 2))
    )
    site.write("rating,x,y\n" + "".join(lines), "a.csv")
    assert len(site.result()) == 40


@pytest.mark.parametrize(
    ("head", "pattern", "features"),
    [("Year,2026\nx,y", "*", ["x", "y"]), ("Na,K", "N*", ["Na"])],
)
def test_a_pattern_finds_an_unusual_header(site, head, pattern, features):
    site.write(f"{head}\n1,2\n2,1\n4,4\n0,3\n", "a.csv")
    assert site.run(features=[pattern])["features"] == features


def test_where_may_compare_a_column_of_numbers_and_words_as_text(site):
    site.write("x,y,c\n1,2,1\n2,1,1\n4,4,1\n0,3,A\n5,5,-\n", "a.csv")
    assert site.result(input={"where": "c <> '-'"})["c"].to_pylist() == [*"111A"]


def test_none_among_numbered_labels_is_no_label(site):
    lines = (f"{x},{y},{[1, 2, None][n % 3]}\n" for n, (x, y) in enumerate(gaussian(30, 2)))
    site.write("x,y,kind\n" + "".join(lines), "a.csv")
    assert site.result(classify={"label": "kind"})["kind"].to_pylist() == [1, 2, None] * 10

"""Conditions and derived features: right, or refused."""

import datetime as dt
import random
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import mahalpipe

from support import B, column, gaussian, table

MODEL = mahalpipe.fit(table(B))
DAYS = [dt.datetime(2026, 1, 1) + dt.timedelta(days=day) for day in range(40)]


def chosen(where, date_format=None, **columns):
    n_rows = len(next(iter(columns.values())))
    data = table(gaussian(n_rows, 2), id=range(n_rows), **columns)
    source = {"where": where, "csv": date_format and {"date_format": date_format}}
    return MODEL.score(data, input=source)["id"].to_pylist()


def derived(expression, data):
    """A stated model with mean 0 and variance 1 makes the first component the feature itself."""
    stated = {"mean": [0], "covariance": [[1]], "pca": 1}
    model = mahalpipe.fit(data, features=[{"derived": expression}], model=stated)
    return column(model.score(data, output={"extra": "components"}), "pc1")


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y-%-m-%-d", "%Y%m%d", "%Y-%m-%dT%H:%M:%SZ"),
        *("%Y-%m-%d %H:%M:%S.%f", "%d/%m/%Y", "%m/%d/%Y", "%-m/%-d/%Y %-I:%M %p", "%d.%m.%Y %H:%M"),
        *("%d %b %Y", "%B %-d, %Y", "%d-%b-%Y", " %Y-%m-%d "),
    ],
)
@pytest.mark.parametrize(
    ("where", "days"),
    [
        ("d < '2026-01-10'", range(9)),
        ("d <= '2026-01-10 00:00:00'", range(10)),
        ("d >= DATE '2026-02-01'", range(31, 40)),
        ("d BETWEEN '2026-1-9' AND '2026-1-11'", [8, 9, 10]),
        ("d IN ('2026-01-02', '2026-02-01')", [1, 31]),
        ("extract(month FROM d) = 2", range(31, 40)),
        ("d + INTERVAL '2 days' > '2026-02-09'", [38, 39]),
    ],
)
def test_dates_in_text_compare_as_dates(spelling, where, days):
    assert chosen(where, d=[day.strftime(spelling) for day in DAYS]) == list(days)


@pytest.mark.parametrize("spelling", ["%m/%d/%Y", "%d/%m/%Y", "%d.%m.%y", "%m-%d-%y %H:%M"])
def test_an_order_of_day_and_month_is_never_guessed(spelling):
    texts = [day.strftime(spelling) for day in DAYS[:12]]
    with pytest.raises(mahalpipe.DataError, match=r"csv\.date_format"):
        chosen("d < '2026-01-08'", d=texts)
    assert chosen("d < '2026-01-08'", spelling.partition(" ")[0], d=texts) == list(range(7))


def test_two_columns_of_dates_in_text_compare_as_dates():
    texts = [day.strftime("%d/%m/%Y") for day in DAYS]
    assert chosen("a < b", a=texts, b=texts[::-1]) == list(range(20))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("d >= 2026-01-05", "single quotes with the year first"),
        ("d >= 01/05/2026", "single quotes with the year first"),
        ("d >= '01/05/2026'", "year first"),
        ("s >= '01/05/2026'", "year first"),
        ("d >= 1767571200", "date in single quotes"),
        ("-1 < x < 1", "x AND x"),
        ("x = 1 OR 2", "true or false"),
        ("x <> NULL", "IS NOT NULL"),
        ("LOG(10, x) > 0", "LOG10"),
        ("x ^ 2 > 1", "POWER"),
        ("s < '20'", "one order as text and another as numbers"),
        ("x > 1; DROP TABLE self", "not a SQL expression"),
        ("my column > 1", "double quotes"),
        ("(" * 5000 + "x > 1" + ")" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_a_misleading_spelling_is_refused_with_the_right_one(where, message):
    with pytest.raises(mahalpipe.UserError, match=message):
        chosen(where, d=DAYS[:2], s=["100", "9"])


def test_arithmetic_neither_rounds_nor_wraps():
    assert_allclose(derived("f * (1.0/3600000)", pa.table({"f": [3.6e6, 9e5]})), [1, 0.25])
    unsigned = {"u": pa.array([1, 5], pa.uint64()), "v": pa.array([3, 2], pa.uint64())}
    assert chosen("u - v > 0", **unsigned) == [1]
    assert chosen("n * n * n > 0", n=[2**62, -(2**62)]) == [0]
    assert chosen("n = 9007199254740993", n=[2**53, 2**53 + 1]) == [1]
    prices = pa.array([Decimal("1.10"), Decimal("2.20")], pa.decimal256(50, 2))
    assert chosen("p * 3 = 3.3", p=prices) == [0]
    assert chosen("f = 0.1", f=np.float32([0.1, 0.2])) == [0]
    assert chosen("ln(f) > 0", f=[-1.0, 3.0]) == [1]


@pytest.mark.parametrize("zone", ["+05:30", "Asia/Kolkata"])
def test_a_time_with_no_zone_is_on_the_clock_of_the_column(zone):
    instants = pa.array(DAYS[:3]).cast(pa.timestamp("us", zone))
    assert chosen("t = '2026-01-02 05:30'", t=instants) == [1]
    assert chosen("t = '2026-01-02T00:00Z'", t=instants) == [1]
    assert chosen("extract(hour FROM t) = 5", t=instants) == [0, 1, 2]


@pytest.mark.parametrize(
    "where",
    [
        *("mod(big, 2) = 1", "abs(big) = 1152921504606846977", "abs(f) <= 0.3", "-f >= -0.3"),
        *("coalesce(f, 0) <= 0.3", "round(f, 1) = 0.3", "p % 0.1 = 0", "abs(p) * 3 = 0.9"),
        *("concat('k', abs(load)) = 'k3'", "mod(load, 2)::text = '1'", "load = 3", "set = 'a'"),
        *("TRY_CAST(v AS DOUBLE) = 1.5", "st.p = 2", "d + INTERVAL '1 month' = '2026-02-02'"),
        *("hm::time > TIME '12:00:00'", "load = ANY(l)", "(load = 3) XOR false", "v >= '1.2.3'"),
        *("abs(load) & 1 = 1", "strftime(d, '%d') = '02'", "trunc(p * 3.3, 1) = 0.9"),
    ],
)
def test_functions_keep_types_and_digits(where):
    columns = {
        "big": [2**60, 2**60 + 1],
        "f": np.float32([0.4, 0.3]),
        "p": [Decimal("0.15"), Decimal("0.30")],
        "load": [2, 3],
        "set": ["b", "a"],
        "v": ["1.2.1", "1.5"],
        "st": [{"p": 1}, {"p": 2}],
        "d": DAYS[:2],
        "hm": ["08:00", "13:30"],
        "l": [[1], [3]],
    }
    assert chosen(where, **columns) == [1]


def test_long_and_wide_conditions_work():
    texts = {f"c{n}": ["1", "02"] for n in range(12)}
    assert chosen(" AND ".join(f"{name} > 1" for name in texts), **texts) == [1]
    assert chosen(" OR ".join(f"n = {2 * n}" for n in range(1000)), n=[1998, 7]) == [0]
    assert chosen(" + ".join(["n"] * 1000) + " = 7000", n=[1998, 7]) == [1]


@pytest.mark.parametrize(
    ("folders", "where", "kept"),
    [
        (["2026-1-5", "2026-1-10", "2026-1-20"], "day >= '2026-01-10'", 2),
        (["2026-01-02 00%3A00%3A00.000000", "2026-01-03"], "day <= '2026-01-02 00:00:00'", 1),
    ],
)
def test_partition_values_compare_as_times(site, folders, where, kept):
    for folder in folders:
        site.write(B, f"day={folder}/a.parquet")
    assert len(site.result(input={"where": where})) == 5 * kept


class Grammar:
    """Draws expressions over the columns of `mixed_table`."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def fill(self, depth, leaves, forms):
        form = self.random.choice(forms if depth > 0 else leaves)
        first, *rest = form.split("$")
        parts = {"N": self.number, "C": self.condition, "T": self.time, "O": self.comparison}
        return first + "".join(parts[part[0]](depth - 1) + part[1:] for part in rest)

    def comparison(self, _):
        return self.random.choice(["=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM"])

    def number(self, depth):
        leaves = ["f", "g", "i", "u", "p", "2", "3", "0.5", "1.25", "(-1)", "1e2"]
        forms = [
            *("($N + $N)", "($N - $N)", "$N * $N", "($N / 4)", "$N / (abs($N) + 1)", "($N % 3)"),
            *("(-$N)", "abs($N)", "floor($N)", "round($N)", "sqrt(abs($N))", "power($N, 2)"),
            *("coalesce($N, $N)", "greatest($N, $N)", "CASE WHEN $C THEN $N ELSE $N END"),
            *("CAST(f AS BIGINT)", "CAST($N AS DOUBLE)", "extract(day FROM $T)", "length(s)"),
        ]
        return self.fill(depth, leaves, leaves + forms)

    def time(self, depth):
        leaves = ["d", "t", "DATE '2026-01-09'", "TIMESTAMP '2026-01-05 12:00:00'"]
        return self.fill(depth, leaves, [*leaves, "(t + INTERVAL '36 hours')", "CAST(t AS DATE)"])

    def condition(self, depth):
        leaves = [
            *("b", "s $O 'b'", "s IN ('a', 'c')", "s LIKE 'a%'", "upper(s) = 'AB'", "g IS NULL"),
            *(
                "d $O '2026-01-07'",
                "t $O '2026-01-07 06:00:00'",
                "i NOT IN (1, -2)",
                "b IS NOT TRUE",
            ),
        ]
        forms = [
            *["($N $O $N)"] * 6,
            *("($T $O $T)", "$C AND $C", "($C OR $C)", "NOT ($C)", "$N BETWEEN $N AND $N"),
            *("$N IS NOT NULL", "$N NOT BETWEEN $N AND $N"),
        ]
        return self.fill(depth, leaves, leaves + 2 * forms)


def mixed_table():
    rng = np.random.default_rng(0)

    def with_gaps(values, kind=None):
        return pa.array([None if rng.random() < 0.15 else each for each in values], kind)

    return table(
        gaussian(60, 2),
        id=range(60),
        f=rng.integers(-20, 20, 60) / 4,
        g=with_gaps(rng.integers(-20, 20, 60) / 8),
        i=with_gaps(rng.integers(-5, 5, 60), pa.int32()),
        u=rng.integers(0, 9, 60).astype(np.uint32),
        p=with_gaps([Decimal(int(n)) / 4 for n in rng.integers(-9, 9, 60)], pa.decimal128(6, 2)),
        s=with_gaps(rng.choice(["a", "ab", "b", "c"], 60)),
        b=with_gaps(rng.random(60) < 0.5),
        d=with_gaps([DAYS[n].date() for n in rng.integers(0, 14, 60)]),
        t=with_gaps([DAYS[0] + dt.timedelta(hours=6 * int(n)) for n in rng.integers(0, 56, 60)]),
    )


@pytest.mark.parametrize("kind", ["condition", "number"])
def test_drawn_expressions_agree_with_duckdb(kind):
    data = mixed_table()
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.register("rows", data)
    compared = 0
    for seed in range(400):
        text = getattr(Grammar(seed), kind)(3)
        try:
            cast = "BOOLEAN" if kind == "condition" else "DOUBLE"
            found = database.sql(f"SELECT CAST(({text}) AS {cast}) FROM rows").fetchall()
        except duckdb.Error:  # it refuses to overflow an unsigned number
            continue
        expected = np.array(found, float)[:, 0]
        try:
            if kind == "condition":
                ours = MODEL.score(data, input={"where": text})["id"].to_pylist()
                assert ours == np.flatnonzero(expected == 1).tolist(), text
            elif " u" not in f" {text}".replace("(", " ").replace("-", " ") or "-" not in text:
                assert_allclose(derived(text, data), expected, rtol=1e-9, atol=1e-9, err_msg=text)
            compared += 1
        except mahalpipe.JobError as error:
            assert "own row" in str(error), text  # a feature that uses no column
    assert compared > 250

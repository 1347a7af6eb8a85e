"""The figures in the summary and on the page, against the scores and the textbook."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from figures import BLUE, INK, ORANGE, RED, Figure
from support import column, gaussian, oracle, table

TEXTBOOK = {"model": {"estimator": "sample"}, "outliers": {"p_values": "chi2"}}


def page_of(site, data, **keys):
    scores = site.result(data, output={"report": True}, **keys)
    return (site.output / "report.html").read_text(), scores


def bars_of(page):
    figure = Figure(page, "Distances against")
    bars = np.vstack([figure.boxes(BLUE), figure.boxes(RED)])
    return bars[np.argsort(bars[:, 0])]


def cutoff_of(page):
    [line] = Figure(page, "Distances against").points("dashes", RED)
    return line[0, 0]


def test_the_histogram_shows_the_distances_and_the_cutoff(site):
    page, scores = page_of(site, np.exp(gaussian(20_000) / 3), **TEXTBOOK)
    bars = bars_of(page)
    middles = (bars[:, 0] + bars[:, 2]) / 2
    edges = [0, *(middles[1:] + middles[:-1]) / 2, np.inf]
    counts = np.histogram(column(scores, "mahalanobis"), edges)[0]
    assert_allclose(bars[:, 3], counts / 200, atol=0.15)  # percentage points
    assert cutoff_of(page) == pytest.approx(stats.chi.isf(0.01, 3), abs=0.01)


def test_a_group_of_lower_rank_is_in_the_histogram(site):
    def two_groups(seed):
        rows = np.random.default_rng(seed).normal(size=(4000, 3))
        rows[2000:, 2] = 0
        return rows

    groups = np.arange(4000) // 2000
    rows = two_groups(1)
    rows[2000:, 0] += 20
    site.write(table(two_groups(0), g=groups), folder="train")
    page, _ = page_of(
        site, table(rows, g=groups), train=str(site.root / "train"), group_by="g",
        model={"estimator": "sample"}, outliers={"p_values": "exact"},
    )  # fmt: skip
    bars = bars_of(page)
    assert bars[bars[:, 2] > 10, 3].sum() == pytest.approx(50, abs=0.5)
    assert cutoff_of(page) == pytest.approx(3.38, abs=0.02)


def test_the_ellipse_lies_at_the_cutoff_and_parts_the_red_dots_from_the_blue(site):
    rows = gaussian(2000, 2)
    figure = Figure(page_of(site, rows, **TEXTBOOK)[0], "Where they lie")
    limit = stats.chi2.isf(0.01, 2)
    [ring] = figure.points("dashes", INK)
    assert_allclose(oracle(rows, ring), limit, rtol=0.02)
    assert oracle(rows, figure.points("dots", BLUE)[0]).max() < 1.02 * limit
    assert oracle(rows, figure.points("dots", RED)[0]).min() > 0.98 * limit


def test_the_q_q_plot_of_gaussian_rows_follows_its_line(site):
    [dots] = Figure(page_of(site, gaussian(20_000), **TEXTBOOK)[0], "Q-Q").points("dots", BLUE)
    bulk = dots[(dots[:, 0] > 0.5) & (dots[:, 0] < 3.5)]
    assert len(bulk) > 100
    assert_allclose(bulk[:, 1], bulk[:, 0], atol=0.08)


def test_the_correlations_have_their_values_and_signs(site):
    rows = gaussian(500) @ [[1, -1, 1], [0, 1, 0], [0, 0, 1]]
    cells = Figure(page_of(site, rows)[0], "Correlations").cells()
    assert {colour for _, colour in cells.values()} == {BLUE, ORANGE}
    for place, expected in np.ndenumerate(np.corrcoef(rows.T)):
        text, colour = cells[place]
        assert float(text) == pytest.approx(expected, abs=0.0051)
        assert colour == (BLUE if expected > 0 else ORANGE)


def test_each_decision_region_has_the_colour_of_the_class_predicted_in_it(site):
    labels = np.arange(1000) % 2
    data = table(gaussian(1000, 2) + 3 * labels[:, None], label=labels)
    figure = Figure(page_of(site, data, classify={"label": "label"})[0], "Predicted classes")
    for label, colour in enumerate([BLUE, ORANGE]):
        boxes = figure.boxes(colour)
        middles = (boxes[:, :2] + boxes[:, 2:]) / 2
        predicted = column(site.model().score(table(middles)), "predicted_class")
        assert len(boxes) > 50 and (predicted == label).mean() > 0.95


def test_labels_that_the_model_has_not_seen_count_as_errors(site):
    labels = np.arange(300) % 3
    data = table(gaussian(300) + 20 * (labels[:, None] == 1), label=labels)
    site.write(data.filter(labels < 2), folder="train")
    page, _ = page_of(site, data, train=str(site.root / "train"), classify={"label": "label"})
    evaluation = site.summary["evaluation"]
    assert (evaluation["correct"], evaluation["rows"]) == (200, 300)
    assert evaluation["unknown_labels"] == 100
    assert evaluation["accuracy"] == pytest.approx(2 / 3)
    assert evaluation["classes"]["0"] == {"precision": 0.5, "recall": 1.0, "rows": 100}
    cells = Figure(page, "Confusion").cells()
    assert cells == {(0, 0): ("100", BLUE), (1, 1): ("100", BLUE)}


def test_the_worst_groups_come_first_with_their_counts(site):
    groups = np.arange(3000) % 3
    rows = gaussian(3000, seed=1)
    rows[1:900:3] += 9
    rows[2:300:3] += 9
    scores = site.against(table(gaussian(3000), g=groups), table(rows, g=groups), group_by="g")
    flagged = np.bincount(groups, column(scores, "is_outlier"))
    found = [(each["group"], each["outliers"]) for each in site.summary["worst_groups"]]
    assert found == [(str(group), flagged[group]) for group in (1, 2, 0)]


def test_each_leading_outlier_is_at_the_row_that_it_names(site):
    site.split(table(gaussian(9000), id=np.arange(9000)), 3, row_group_size=1000)
    scores = site.result(input={"where": "id % 3 > 0"})
    farthest = np.argsort(-column(scores, "mahalanobis"))[:20]
    leaders = site.summary["leading_outliers"]
    assert [each["ids"]["id"] for each in leaders] == column(scores, "id")[farthest].tolist()
    for leader in leaders:
        stored = pq.read_table(site.input / leader["file"])
        assert stored["id"][leader["row"] - 1].as_py() == leader["ids"]["id"]


@pytest.mark.parametrize(("keep", "shown"), [("all", False), (["email"], True)])
def test_a_column_that_is_no_id_reaches_the_report_only_if_the_job_names_it(site, keep, shown):
    site.write(table(gaussian(900), email=[f"{n}@example.org" for n in range(900)]))
    site.result(output={"keep": keep, "report": True})
    for name in ("summary.json", "report.html"):
        assert ("@example.org" in (site.output / name).read_text()) == shown


def test_the_expected_rate_under_a_distance_is_the_tail_beyond_it(site):
    site.result(gaussian(50_000), outliers={"distance": 3})
    expected = site.summary["expected_outlier_rate"]
    assert expected == pytest.approx(stats.chi.sf(3, 3), rel=0.01)
    assert site.summary["outlier_rate"] == pytest.approx(expected, rel=0.1)

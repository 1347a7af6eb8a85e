"""The figures about distances and outliers."""

from collections.abc import Sequence

import numpy as np

from mahalpipe.formats.files.partitions import partition_order
from mahalpipe.model.fitted import FittedModel
from mahalpipe.report.charts import (
    BLUE,
    INK,
    MUTED,
    RED,
    Cell,
    Chart,
    Heatmap,
    Span,
    class_colour,
    padded,
    shortened,
)
from mahalpipe.report.text import Facts, percent
from mahalpipe.scoring import tally as tallies
from mahalpipe.scoring.plane import Plane
from mahalpipe.scoring.tally import Tally
from mahalpipe.stats.arrays import Floats, diagonals
from mahalpipe.stats.counts import bin_edges
from mahalpipe.stats.factor import correlation
from mahalpipe.stats.selection import leading
from mahalpipe.stats.tails import chi2_tail

MAX_CORRELATED = 40
_MAX_ELLIPSES = 12
_MAX_BARS = 400
_TIME_KEYS = ("year", "month", "week", "day", "hour", "dt", "ds", "time")


def chi_quantiles(tail: Floats, rank: int) -> Floats:
    """The distances that a Gaussian row exceeds with these chances."""
    grid = np.linspace(max(np.sqrt(rank) - 6, 0), np.sqrt(rank) + 20, 2000)
    return np.interp(-np.log(tail), -chi2_tail(grid**2, rank, log=True), grid)


def _survival(tally: Tally) -> tuple[Floats, Floats]:
    """The upper edge of each bin of distances, and the share of rows beyond it."""
    counts = tally.distances.counts
    edges = bin_edges(tally.distances.values + 1, tallies.DISTANCE_BITS)
    return edges, 1 - np.cumsum(counts) / max(int(counts.sum()), 1)


def cutoff_distance(model: FittedModel, tally: Tally) -> float | None:
    """The distance that the rule flags in the largest stratum, or where flagged rows begin."""
    decision = model.decision
    if decision.rule == "distance":
        return decision.limit
    if model.mixture:  # its density decides, and no one distance
        return None
    flagged = tally.outliers.counts.sum() / max(int(tally.scored.counts.sum()), 1)
    if decision.rule == "alpha" and not (model.law.empirical and flagged):
        gaussians = model.gaussians
        ranks = np.broadcast_to(gaussians.factor.rank, gaussians.count.shape)
        largest = np.lexsort((gaussians.count, ranks))[-1:]
        return float(np.sqrt(model.squared_at(decision.limit, largest)[0]))
    edges, beyond = _survival(tally)
    return float(edges[np.argmax(beyond <= flagged + 1e-12)]) if flagged and len(edges) else None


def view_span(values: Floats, also: Floats) -> Span:
    """All of `values`, unless a few lie so far out that the rest would shrink to a dot."""
    low, high = np.quantile(values, [0.02, 0.98])
    reach = 2.5 * (high - low) or np.inf
    low = max(values.min(), low - reach)
    high = min(values.max(), high + reach)
    return padded(float(also.min(initial=low)), float(also.max(initial=high)))


def scatter(model: FittedModel, plane: Plane, tally: Tally, cutoff: float | None) -> Chart | None:
    sample = tally.sample
    if not sample.shape[1]:
        return None
    points = sample[[tallies.X, tallies.Y]]
    flagged = sample[tallies.IS_OUTLIER] > 0
    leaders = np.array([leader["point"] for leader in tally.leaders]).reshape(-1, 2).T
    outliers = np.hstack([points[:, flagged], leaders[:, ~np.isnan(leaders).any(axis=0)]])
    one_feature = len(model.features) == 1
    rings = [] if cutoff is None or one_feature else _ellipses(model, plane, cutoff)
    shown = np.hstack([points, outliers[:, np.isfinite(outliers).all(axis=0)]])
    # With many features the cutoff lies so far out that the rows would shrink to a dot inside it.
    roomy = len(model.features) > 10 and any(
        np.ptp(ring[0]) > 3 * np.ptp(points[0]) for ring in rings
    )
    rings = [] if roomy else rings
    outline = np.hstack([np.zeros((2, 0)), *rings])
    chart = Chart(*plane.labels, view_span(shown[0], outline[0]), view_span(shown[1], outline[1]))
    chart.dots(points[:, ~flagged], BLUE, 0.6)
    chart.dots(outliers, RED, 0.9)
    if cutoff is not None and one_feature and cutoff < chart.y_span[1]:
        rings = [np.array([chart.x_span, [cutoff, cutoff]])]
    for ring in rings:
        chart.line(ring, INK, "dashes")
    chart.legend = [(BLUE, "ordinary"), (RED, "outlier"), *[(INK, "cutoff (dashed)")] * bool(rings)]
    return chart


def _ellipses(model: FittedModel, plane: Plane, cutoff: float) -> list[Floats]:
    """The shadow that each cutoff surface casts on the plane."""
    gaussians = model.gaussians
    if len(plane.axes) > 1:
        return [_ellipse(np.zeros(2), np.eye(2), cutoff)]
    if len(gaussians.mean) > _MAX_ELLIPSES:
        return []
    axes = plane.axes[0]
    centres = (gaussians.mean - plane.origin[0]) @ axes.T
    covariances = np.broadcast_to(axes @ gaussians.covariance @ axes.T, (len(centres), 2, 2))
    return [_ellipse(*each, cutoff) for each in zip(centres, covariances, strict=True)]


def _ellipse(centre: Floats, covariance: Floats, radius: float) -> Floats:
    angles = np.linspace(0, 2 * np.pi, 49)
    circle = radius * np.array([np.cos(angles), np.sin(angles)])
    variance, directions = np.linalg.eigh(covariance)
    return centre[:, None] + (directions * np.sqrt(np.maximum(variance, 0))) @ circle


def clusters(model: FittedModel, plane: Plane, tally: Tally) -> Chart | None:
    """Those of the largest group, or of the first few classes, over the sampled rows."""
    if model.mixture is None or len(model.features) < 2 or not tally.sample.shape[1]:
        return None
    codes = list(range(min(len(model.strata), _MAX_ELLIPSES)))
    if model.strata.group_by:
        codes = [int(model.gaussians.count.argmax())]
    at = codes[0] if len(plane.axes) > 1 else 0
    axes = plane.axes[at]
    shown = np.isin(tally.sample[tallies.PREDICTED_CLASS], codes)
    points = tally.sample[[tallies.X, tallies.Y]][:, shown]
    rings = []
    for code in codes:
        means, covariances = model.mixture.shadows(code, axes)
        centres = means - axes @ plane.origin[at]
        rings += [(code, _ellipse(*each, 2.0)) for each in zip(centres, covariances, strict=True)]
    outline = np.hstack([ring for _, ring in rings])
    x_span, y_span = (padded(each.min(), each.max()) for each in outline)
    chart = Chart(*plane.labels, x_span, y_span)
    chart.dots(points, MUTED, 0.4)
    for code, ring in rings:
        chart.line(ring, class_colour(code))
    if len(model.strata) > 1:
        chart.legend = [(class_colour(code), model.strata.name(code)) for code in codes]
    return chart


def histogram(tally: Tally, rank: int, cutoff: float | None, with_law: bool) -> Chart | None:
    uppers, beyond = _survival(tally)
    if not len(uppers):
        return None
    total = tally.distances.counts.sum()
    law = chi_quantiles(np.array([0.99999, 0.0001]), rank)
    low = min(law[0], uppers[0] * 0.98) if rank > 20 else 0.0
    bulk = uppers[np.argmax(beyond <= 0.002)]
    high = 1.05 * max(
        law[1], cutoff or 0, min(bulk, 3 * max(law[1], uppers[np.argmax(beyond <= 0.5)]))
    )
    edges = np.linspace(low, high, int(np.clip(2 * np.sqrt(total), 10, 50)) + 1)
    # The fine bins are spread evenly over their width, and the last bar takes all that lies beyond.
    lowers = bin_edges(tally.distances.values, tallies.DISTANCE_BITS)
    steps = np.column_stack([np.append(1.0, beyond[:-1]), beyond]).ravel()
    tail = np.interp(edges[:-1], np.column_stack([lowers, uppers]).ravel(), steps)
    heights = 100 * -np.diff(tail, append=0.0)

    width = edges[1] - edges[0]
    curve = np.linspace(low, high, 201)
    expected = 100 * -np.diff(chi2_tail(curve**2, rank)) * width / (curve[1] - curve[0])
    chart = Chart(
        "distance", "% of rows", (low, high), (0, 1.08 * max(heights.max(), expected.max()))
    )
    bars = np.array([edges[:-1] + 0.06 * width, 0 * heights, edges[1:] - 0.06 * width, heights])
    beyond_cutoff = edges[:-1] + width / 2 > (np.inf if cutoff is None else cutoff)
    chart.boxes(bars[:, ~beyond_cutoff], BLUE, 0.6)
    chart.boxes(bars[:, beyond_cutoff], RED, 0.7)
    if with_law:
        chart.line(np.array([(curve[1:] + curve[:-1]) / 2, expected]), INK)
        chart.legend = [(BLUE, "observed"), (INK, "Gaussian data")]
    if cutoff is not None:
        chart.line(np.array([[cutoff, cutoff], chart.y_span]), RED, "dashes")
        chart.legend.append((RED, f"beyond the cutoff, {cutoff:.3g}"))
    return chart


def quantiles(tally: Tally, rank: int) -> Chart | None:
    observed, beyond = _survival(tally)
    if len(observed) < 2:
        return None
    expected = chi_quantiles(beyond + 0.5 / tally.distances.counts.sum(), rank)
    top = max(
        min(observed[-1], 4 * max(expected[-1], observed[np.argmax(beyond <= 0.5)])), expected[-1]
    )
    y_span = padded(min(observed[0], expected[0]), top)
    chart = Chart(
        "distance if Gaussian", "observed distance", padded(expected[0], expected[-1]), y_span
    )
    chart.line(np.array([expected[[0, -1]]] * 2), MUTED)
    chart.dots(np.array([expected, observed]), BLUE, 0.8)
    return chart


def rates_over_time(partitions: Sequence[Facts], limit: float | None) -> Chart | None:
    """Along the partition keys that look like time, or else along the outermost."""
    if len(partitions) < 2:
        return None
    parts = [each["partition"].split("/") for each in partitions]
    keys = [part.partition("=")[0] for part in parts[0]]
    timely = [
        at for at, key in enumerate(keys) if key.lower() in _TIME_KEYS or "date" in key.lower()
    ]
    used = timely or [0]
    totals: dict[str, Floats] = {}
    for each, path in zip(partitions, parts, strict=True):
        name = "/".join(path[at] for at in used if at < len(path))
        totals[name] = totals.get(name, 0) + np.array([each["outliers"], each["scored"]], float)
    names = sorted(totals, key=partition_order)[-_MAX_BARS:]
    shown = ["/".join(part.partition("=")[2] for part in name.split("/")) for name in names]
    rates = np.array([100 * totals[name][0] / max(totals[name][1], 1) for name in names])

    line = np.inf if limit is None else 100 * limit
    top = 1.1 * max(rates.max(), line if np.isfinite(line) else 0) or 1.0
    label = "/".join(keys[at] for at in used)
    chart = Chart(label, "% outliers", (-0.6, len(names) - 0.4), (0, top), 980, 240)
    places = np.arange(len(names))
    ticks = range(len(names) // 16, len(names), -(-len(names) // 8))
    chart.x_ticks = [(float(chart.x(at)), shortened(shown[at], 16)) for at in ticks]
    bars = np.array([places - 0.4, 0 * rates, places + 0.4, rates])
    chart.boxes(bars[:, rates <= line], BLUE, 0.75)
    chart.boxes(bars[:, rates > line], RED)
    if limit is not None:
        chart.line(np.array([chart.x_span, [line, line]]), RED, "dashes")
        chart.legend = [(RED, f"alert limit, {percent(limit)}")]
    return chart


def correlations(model: FittedModel) -> Heatmap | None:
    """Within groups or classes where there are any; of the most correlated features if many."""
    if len(model.features) < 2:
        return None
    gaussians = model.gaussians
    weights = np.ones(1) if gaussians.shared else gaussians.count
    matrix = correlation(np.tensordot(weights, gaussians.covariance, 1))
    strength = np.abs(matrix - np.diag(diagonals(matrix))).max(axis=1)
    shown = leading(strength, MAX_CORRELATED)
    cells = [
        Cell(row, column, BLUE if value > 0 else "#e08214", abs(float(value)), f"{value:z.2f}")
        for (row, column), value in np.ndenumerate(matrix[np.ix_(shown, shown)])
    ]
    return Heatmap([model.features[at].name for at in shown], cells)

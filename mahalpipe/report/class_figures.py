"""The figures about classes."""

from typing import Any

import numpy as np

from mahalpipe.model.classifiers import SvmClassifier
from mahalpipe.model.fitted import FittedModel
from mahalpipe.report.charts import BLUE, MUTED, RED, Cell, Chart, Heatmap, class_colour
from mahalpipe.report.outlier_figures import view_span
from mahalpipe.scoring import tally as tallies
from mahalpipe.scoring.plane import Plane
from mahalpipe.scoring.tally import Tally
from mahalpipe.stats.arrays import ratio
from mahalpipe.stats.selection import leading

MAX_CLASSES = 100
_LEGEND_CLASSES = 12
_GRID = (200, 142)


def class_scatter(model: FittedModel, plane: Plane, tally: Tally, predicted: bool) -> Chart | None:
    points = tally.sample[[tallies.X, tallies.Y]]
    codes = tally.sample[tallies.PREDICTED_CLASS if predicted else tallies.TRUE_CLASS].astype(int)
    if not (codes >= 0).any():
        return None
    chart = Chart(
        *plane.labels, view_span(points[0], np.zeros(0)), view_span(points[1], np.zeros(0))
    )
    if predicted and plane.is_classifier_space:
        _shade_regions(chart, model)
    chart.dots(points[:, codes < 0], MUTED, 0.25)
    classes, sizes = np.unique(codes[codes >= 0], return_counts=True)
    for code in classes[np.argsort(-sizes, kind="stable")]:  # rare classes go on top
        chart.dots(points[:, codes == code], class_colour(code), 0.75)
    if len(model.strata) <= _LEGEND_CLASSES:
        chart.legend = [
            (class_colour(code), model.strata.name(code)) for code in range(len(model.strata))
        ]
    chart.legend += [(MUTED, "no known label")] * bool((codes < 0).any())
    return chart


def _shade_regions(chart: Chart, model: FittedModel) -> None:
    xs = np.linspace(*chart.x_span, _GRID[0] + 1)
    ys = np.linspace(*chart.y_span, _GRID[1] + 1)
    centres = np.array(np.meshgrid((xs[1:] + xs[:-1]) / 2, (ys[1:] + ys[:-1]) / 2)).reshape(2, -1)
    classifier = model.classifier
    assert classifier is not None
    score = classifier.decisions if isinstance(classifier, SvmClassifier) else classifier.log_joint
    winners = np.concatenate(
        [score(part).argmax(axis=0) for part in np.split(centres, _GRID[1], 1)]
    )
    winners = winners.reshape(_GRID[::-1])
    # One box per run of a class along each row of the grid.
    row, first = np.nonzero(np.diff(winners, axis=1, prepend=-1))
    last = np.nonzero(np.diff(winners, axis=1, append=-1))[1]
    boxes = np.array([xs[first], ys[row], xs[last + 1], ys[row + 1]])
    owners = winners[row, first]
    for code in np.unique(owners):
        chart.boxes(boxes[:, owners == code], class_colour(code), 0.16)


def confusion(evaluation: dict[str, Any]) -> Heatmap:
    """Of the largest classes, if there are many. Shading is by share of the true class."""
    counts = np.array(evaluation["confusion_matrix"])
    shares = ratio(counts, counts.sum(axis=1, keepdims=True))
    shown = leading(counts.sum(axis=1), MAX_CLASSES)
    cells = [
        Cell(
            row,
            column,
            BLUE if row == column else RED,
            float(share**0.5),
            f"{counts[shown[row], shown[column]]:,}",
        )
        for (row, column), share in np.ndenumerate(shares[np.ix_(shown, shown)])
        if share
    ]
    return Heatmap([evaluation["labels"][code] for code in shown], cells)

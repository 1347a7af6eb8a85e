"""The page: one file with no scripts, which asks the network for nothing."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from mahalpipe.job import Job
from mahalpipe.model.fitted import FittedModel
from mahalpipe.report import charts, class_figures, outlier_figures, text, time_figures
from mahalpipe.scoring.plane import Plane
from mahalpipe.scoring.tally import Tally
from mahalpipe.stats.selection import leading
from mahalpipe.version import VERSION

_SETTINGS_CHARACTERS = 100_000


def render(
    job: Job,
    model: FittedModel,
    summary: text.Facts,
    tally: Tally,
    partitions: list[dict[str, Any]],
) -> bytes:
    """`partitions` covers the whole output; `tally`, the rows scored by this model."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": text.number,
        "percent": text.percent,
        "short": charts.shortened,
        "commas": "{:,.0f}".format,
    }
    with np.errstate(all="ignore"):
        figures = _figures(job, model, summary, tally, partitions)
    stated = job.model_dump(mode="json", exclude_unset=True)
    settings = yaml.safe_dump(stated, allow_unicode=True, sort_keys=False, default_flow_style=None)
    page = environment.get_template("page.html").render(
        figures,
        summary=summary,
        text=text,
        tallied=int(tally.notes.counts.sum()),
        sampled=tally.sample.shape[1],
        worst_partitions=sorted(partitions, key=lambda each: -(each["outlier_rate"] or 0))[:5],
        settings=charts.shortened(settings, _SETTINGS_CHARACTERS),
        has_secrets=bool(job.training.storage_options or job.output_storage_options),
        version=VERSION,
    )
    return page.encode(errors="replace")


def _figures(
    job: Job,
    model: FittedModel,
    summary: text.Facts,
    tally: Tally,
    partitions: list[dict[str, Any]],
) -> dict[str, Any]:
    plane = Plane.of(model)
    cutoff = outlier_figures.cutoff_distance(model, tally)
    figures: dict[str, Any] = {
        "scatter": outlier_figures.scatter(model, plane, tally, cutoff),
        "clusters": outlier_figures.clusters(model, plane, tally),
        "histogram": outlier_figures.histogram(tally, model.rank, cutoff, not model.mixture),
        "quantiles": None if model.mixture else outlier_figures.quantiles(tally, model.rank),
        "rates": outlier_figures.rates_over_time(
            partitions, job.alerts.outlier_rate if job.alerts else None
        ),
        "correlations": outlier_figures.correlations(model),
        "time": time_figures.over_time(model, summary, tally),
        "classes": None,
    }
    if model.strata.label:
        evaluation = summary["evaluation"] or {"classes": {}}
        predicted = tally.scored.dense(len(model.strata))
        largest = leading(model.gaussians.count, class_figures.MAX_CLASSES)
        figures["classes"] = {
            "true": class_figures.class_scatter(model, plane, tally, predicted=False),
            "predicted": class_figures.class_scatter(model, plane, tally, predicted=True),
            "regions": plane.is_classifier_space,
            "confusion": summary["evaluation"] and class_figures.confusion(evaluation),
            "rows": [
                {
                    "name": model.strata.name(code),
                    "colour": charts.class_colour(code),
                    "trained": model.gaussians.count[code],
                    "predicted": predicted[code],
                    **evaluation["classes"].get(model.strata.name(code), {}),
                }
                for code in largest
            ],
        }
    return figures

"""The page: one file with no scripts, which asks the network for nothing."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from mahalpipe.job import Settings
from mahalpipe.model.fitted import FittedModel
from mahalpipe.report import charts, class_figures, outlier_figures, text, time_figures
from mahalpipe.scoring.plane import Plane
from mahalpipe.scoring.tally import Tally
from mahalpipe.stats.selection import leading
from mahalpipe.version import VERSION

_SETTINGS_CHARACTERS = 100_000


def render(
    job: Settings,
    model: FittedModel,
    summary: text.Facts,
    tally: Tally,
    partitions: list[dict[str, Any]],
    stated: dict[str, Any] | None = None,
) -> bytes:
    """`partitions` covers the whole output; `tally`, the rows scored by this model. `stated`
    are settings to show in place of the job's."""
    with np.errstate(all="ignore"):
        figures = _figures(job, model, summary, tally, partitions)
    stated = stated or job.model_dump(mode="json", exclude_unset=True)
    settings = yaml.safe_dump(stated, allow_unicode=True, sort_keys=False, default_flow_style=None)
    page = (
        _environment()
        .get_template("page.html")
        .render(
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
    )
    return page.encode(errors="replace")


def render_model(model: FittedModel, summary: text.Facts) -> str:
    """A fragment that describes a model, for a notebook."""
    overall = model.overall
    spread = np.sqrt(np.diagonal(overall.covariance[0]))
    decision = model.decision
    facts = dict(text.model_facts(summary, model.provenance.rows))
    facts["Rule"] = text.rule_text({"rule": {decision.rule: decision.limit}})
    facts["P-values"] = model.law.name
    features = list(zip(model.feature_names, overall.mean[0], spread, strict=True))
    template = _environment().get_template("model.html")
    return template.render(facts=facts, features=features, warnings=summary["warnings"])


def prepare() -> None:
    """Compiles the templates, for a run that has time to spare."""
    for name in ("page.html", "figures.html"):
        _environment().get_template(name)


@cache
def _environment() -> Environment:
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
    return environment


def _figures(
    job: Settings,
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

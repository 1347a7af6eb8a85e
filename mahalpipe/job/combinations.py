"""The one table of settings that do not go together. Every other combination works."""

from collections.abc import Callable

from mahalpipe.job.schema import Settings


def _method(job: Settings) -> str | None:
    return job.classify.method if job.classify else None


def _stated(job: Settings) -> bool:
    return job.model.mean is not None


def _mixes(job: Settings) -> bool:
    return job.model.estimator == "mixture"


def _matrices(job: Settings) -> int:
    return (job.model.covariance is not None) + (job.model.precision is not None)


# The key to point at, the test, and the reason with the way out.
REFUSED: list[tuple[str, Callable[[Settings], object], str]] = [
    (
        "outliers",
        lambda job: len(job.outliers.rules) > 1,
        "`alpha`, `fdr`, `top` and `distance` are different rules. Keep one.",
    ),
    (
        "exclude",
        lambda job: job.exclude and job.model.path and not job.features,
        "`exclude` would be ignored: the saved model's features are fixed. Remove it.",
    ),
    (
        "group_by",
        lambda job: job.classify and job.group_by,
        "`classify` cannot be combined with `group_by`: a model holds either classes or groups. "
        "Run one job per group with `input.where`.",
    ),
    (
        "outliers.missing",
        lambda job: job.missing == "partial" and job.needs_every_feature,
        "`partial` cannot be combined with `pca` or `svm`, which need every feature. Use `skip`.",
    ),
    (
        "output.rescore",
        lambda job: job.output.rescore == "new" and (job.outliers.top or job.outliers.fdr),
        "`top` and `fdr` span the whole input, so they cannot be combined with `rescore: new`. "
        "Use `alpha` or `distance`.",
    ),
    (
        "schedule",
        lambda job: job.schedule and job.output.rescore is None,
        "A job with a `schedule` must set `output.rescore`: `all` removes scores whose input has "
        "expired, and `new` keeps them.",
    ),
    (
        "model",
        lambda job: _matrices(job) != _stated(job),
        "A stated model needs `mean` and exactly one of `covariance` and `precision`.",
    ),
    (
        "model.mean",
        lambda job: (
            _stated(job)
            and (
                job.model.estimator not in ("auto", "sample") or job.model.weights or job.model.path
            )
        ),
        "A stated `mean` leaves nothing for `estimator`, `weights` or `path` to do. Remove one.",
    ),
    (
        "model.mean",
        lambda job: _stated(job) and (job.classify or job.group_by),
        "A stated `mean` is one Gaussian, so it cannot be combined with `classify` or `group_by`.",
    ),
    (
        "train",
        lambda job: (
            job.train
            and (job.model.path or (_stated(job) and job.outliers.p_values != "empirical"))
        ),
        "`train` would be ignored: nothing is fitted under `model.path` or a stated `mean`. "
        "Remove one.",
    ),
    (
        "classify.svm",
        lambda job: job.classify and job.classify.svm and _method(job) != "svm",
        "`classify.svm` applies to `method: svm` only. Set that method, or remove the section.",
    ),
    (
        "classify.svm",
        lambda job: (
            job.classify
            and (svm := job.classify.svm)
            and svm.kernel == "linear"
            and (svm.gamma or svm.landmarks)
        ),
        "`gamma` and `landmarks` apply to `kernel: rbf` only. Set that kernel, or remove them.",
    ),
    (
        "classify.priors",
        lambda job: (
            job.classify and _method(job) == "minimum_distance" and job.classify.priors != "equal"
        ),
        "`minimum_distance` has no probabilities for `priors` to weigh. Use `method: mahalanobis`.",
    ),
    (
        "output.extra",
        lambda job: (
            "class_probabilities" in job.output.extra
            and _method(job) in ("svm", "minimum_distance")
        ),
        "`class_probabilities` needs `method: mahalanobis` or `maximum_likelihood`; the other "
        "methods have no posterior.",
    ),
    (
        "output.extra",
        lambda job: job.output.has_class_extras and not (job.classify or job.model.path),
        "`class_distances` and `class_probabilities` need `classify`.",
    ),
    (
        "output.extra",
        lambda job: "components" in job.output.extra and not (job.model.pca or job.model.path),
        "`components` needs `model.pca`, such as `pca: 2`.",
    ),
    (
        "model.estimator",
        lambda job: (
            (job.model.clusters or "cluster" in job.output.extra)
            and not (_mixes(job) or job.model.path)
        ),
        "`clusters` and the `cluster` extra need `model.estimator: mixture`.",
    ),
    (
        "outliers.p_values",
        lambda job: _mixes(job) and job.outliers.p_values in ("chi2", "exact"),
        "A mixture's density has no Gaussian law. Use `p_values: auto`.",
    ),
    (
        "model.pca",
        lambda job: _mixes(job) and job.model.pca and _method(job) == "maximum_likelihood",
        "A mixture classifies by all the features, and finds its own components where they are "
        "many. Remove `pca`.",
    ),
    (
        "time",
        lambda job: (job.time or job.context) and (job.classify or _stated(job)),
        "`time` and `context` cannot be combined with `classify` or a stated `mean`. Remove one.",
    ),
    (
        "time",
        lambda job: job.time and (job.outliers.top or job.outliers.fdr),
        "`top` and `fdr` span the whole input, and `time` judges each row by those before it. "
        "Use `alpha`.",
    ),
    (
        "alerts.event_rows",
        lambda job: job.alerts and job.alerts.event_rows and not (job.time or job.model.path),
        "Events need `time`, such as `time: ts`.",
    ),
    (
        "engine.workers",
        lambda job: job.engine.workers and "://" in (job.engine.scheduler or ""),
        "A cluster has its own workers. Remove `engine.workers`.",
    ),
]


def refusal(job: Settings) -> tuple[str, str] | None:
    """The key and the reason of the first refused combination that the job has."""
    return next(((key, reason) for key, applies, reason in REFUSED if applies(job)), None)

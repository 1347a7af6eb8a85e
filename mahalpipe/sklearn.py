"""Estimators for scikit-learn's pipelines and searches."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin, OutlierMixin
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from mahalpipe.api import Model, fit
from mahalpipe.errors import UserError, listed
from mahalpipe.formats.arrow import numbers, to_arrow, truths
from mahalpipe.sources.memory import arrow_table
from mahalpipe.stats.arrays import Floats

__all__ = ["MahalanobisClassifier", "MahalanobisDetector"]

_LEAST_LOG_P = -1e30  # metrics refuse infinities


class _Estimator(BaseEstimator):
    """What the two share: checked arrays in, and a `Model` behind them."""

    model_: Model
    estimator: str
    clusters: int | None
    random_state: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._allows_gaps
        return tags

    @property
    def _allows_gaps(self) -> bool:
        return True

    def _validated(self, *arrays: Any, **options: Any) -> Any:
        finite = "allow-nan" if self._allows_gaps else True
        floats = [np.float64, np.float32]
        return validate_data(self, *arrays, dtype=floats, ensure_all_finite=finite, **options)

    @property
    def _names(self) -> list[str]:
        places = (f"x{place}" for place in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", places))

    def _fit(self, table: pa.Table, **sections: Any) -> None:
        seed = 0 if self.random_state is None else self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        model = {"estimator": self.estimator, "clusters": self.clusters, "seed": int(seed)}
        try:
            self.model_ = fit(table, features=self._names, model=model, **sections)
        except UserError as error:
            raise ValueError(str(error)) from error

    def _scores(self, rows: Floats, *extra: str) -> pa.Table:
        output = {"keep": [], "extra": list(extra)}
        return self.model_.score(arrow_table(rows, self._names), output=output)

    def _new_rows(self, X: Any) -> Floats:
        check_is_fitted(self, "model_")
        return self._validated(X, reset=False)


class MahalanobisDetector(OutlierMixin, _Estimator):
    """Flags rows whose p-value is below `alpha`, or else the share `contamination` of the training
    rows and all that are as unusual. The other parameters are the job's keys of those names.

    After `fit`, `model_` is the `mahalpipe.Model`, and `offset_` the `score_samples` below which a
    row is an outlier.
    """

    def __init__(
        self,
        estimator: str = "auto",
        *,
        alpha: float = 0.01,
        contamination: float | str = "auto",
        p_values: str = "auto",
        clusters: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.alpha = alpha
        self.contamination = contamination
        self.p_values = p_values
        self.clusters = clusters
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        share = self.contamination
        if share != "auto" and not (isinstance(share, Real) and 0 < float(share) <= 0.5):
            raise ValueError(f"`contamination` is {share!r}. Pass 'auto', or a share in (0, 0.5].")
        rows = self._validated(X, ensure_min_samples=2)
        outliers = {"alpha": self.alpha, "p_values": self.p_values}
        self._fit(arrow_table(rows, self._names), outliers=outliers)
        self.location_ = self.model_.mean
        self.covariance_ = self.model_.covariance
        if share == "auto":
            self.offset_ = float(np.log10(self.alpha))
        else:
            self.offset_ = float(np.quantile(self._log_p_values(rows), float(share)))
        return self

    def _log_p_values(self, rows: Floats) -> Floats:
        scores = self._scores(rows, "log10_p_value")
        log_p = np.maximum(_floats(scores["log10_p_value"], null=0.0), _LEAST_LOG_P)
        # A row that breaks a constraint can be an outlier at any alpha.
        flagged = truths(scores["is_outlier"].combine_chunks())
        return np.where(flagged, np.minimum(log_p, np.log10(self.alpha) - 1e-12), log_p)

    def score_samples(self, X: Any) -> Floats:
        """The log10 of each p-value: the lower, the more unusual. Zero for a row of gaps alone."""
        return self._log_p_values(self._new_rows(X))

    def decision_function(self, X: Any) -> Floats:
        """Negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Any:
        """-1 for outliers, and 1 for the rest."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def mahalanobis(self, X: Any) -> Floats:
        """The squared distances, as scikit-learn's covariance estimators give them."""
        return _floats(self._scores(self._new_rows(X))["mahalanobis"]) ** 2


class MahalanobisClassifier(ClassifierMixin, _Estimator):
    """Gives each row a class. The parameters are the job's keys of those names. `priors` may also
    be a sequence in the order of `classes_`.

    After `fit`, `model_` is the `mahalpipe.Model`, whose classes are places in `classes_`.
    """

    def __init__(
        self,
        method: str = "maximum_likelihood",
        *,
        estimator: str = "auto",
        priors: Any = None,
        svm: Mapping[str, Any] | None = None,
        clusters: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.method = method
        self.estimator = estimator
        self.priors = priors
        self.svm = svm
        self.clusters = clusters
        self.random_state = random_state

    @property
    def _allows_gaps(self) -> bool:
        return self.method != "svm"

    def fit(self, X: Any, y: Any) -> Self:
        rows, labels = self._validated(X, y, ensure_min_samples=2)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("`y` has only one class. Pass rows of two or more.")
        label = "class"
        while label in self._names:
            label += "_"
        priors = self._priors()
        classify = {"label": label, "method": self.method, "priors": priors, "svm": self.svm}
        table = arrow_table(rows, self._names).append_column(label, to_arrow(codes))
        self._fit(table, classify=classify)
        weights = np.ones(len(self.classes_)) if priors == "equal" else np.bincount(codes)
        weights = np.array(list(priors.values())) if isinstance(priors, dict) else weights
        self.class_prior_ = weights / weights.sum()
        return self

    def _priors(self) -> str | dict[str, float]:
        priors = self.priors
        if priors is None:
            return "equal" if self.method == "minimum_distance" else "proportional"
        if isinstance(priors, str):
            return priors
        classes = self.classes_.tolist()
        if isinstance(priors, Mapping):
            priors = [priors[each] for each in classes] if set(priors) == set(classes) else []
        if np.shape(priors) != (len(classes),):
            raise ValueError(f"`priors` needs one number for each of: {listed(classes)}.")
        return {str(code): float(prior) for code, prior in enumerate(priors)}

    def predict(self, X: Any) -> Any:
        """A row of gaps alone gets the class with the largest prior."""
        predicted = self._scores(self._new_rows(X))["predicted_class"]
        commonest = int(self.class_prior_.argmax())
        return self.classes_[_floats(predicted, null=commonest).astype(int)]

    @available_if(lambda self: self.method == "svm" and len(getattr(self, "classes_", ())) <= 2)
    def decision_function(self, X: Any) -> Floats:
        """For an SVM of two classes: the margin, which is positive for the second."""
        scores = self._scores(self._new_rows(X))
        return _floats(scores["margin"]) * (2 * _floats(scores["predicted_class"]) - 1)

    @available_if(lambda self: self.method in ("mahalanobis", "maximum_likelihood"))
    def predict_proba(self, X: Any) -> Floats:
        """(n_rows, n_classes), in the order of `classes_`."""
        scores = self._scores(self._new_rows(X), "class_probabilities").flatten()
        table = np.zeros((len(scores), len(self.classes_)))
        for code in self.model_.keys or ():
            table[:, code] = _floats(scores[f"class_probabilities.{code}"], self.class_prior_[code])
        return table


def _floats(column: pa.ChunkedArray, null: float = np.nan) -> Floats:
    return numbers(column.combine_chunks(), null).astype(np.float64)

"""The estimators, by the names that `model.estimator` takes."""

from mahalpipe.fitting.estimators import auto, euclidean, mcd, mixture, sample, shrinkage

ESTIMATORS = {
    "auto": auto.AUTO,
    "sample": sample.SAMPLE,
    "mcd": mcd.MCD,
    "mixture": mixture.MIXTURE,
    "ledoit_wolf": shrinkage.LEDOIT_WOLF,
    "oas": shrinkage.OAS,
    "diagonal": euclidean.DIAGONAL,
    "identity": euclidean.IDENTITY,
}

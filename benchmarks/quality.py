"""How well outliers are ranked, beside the peers: python benchmarks/quality.py FOLDER

FOLDER holds labelled tables as .npz files with the arrays X and y, as ADBench publishes them.
"Clean" fits on half of the ordinary rows and scores the rest. "Dirty" fits and scores all rows.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import mahalpipe


def ours(estimator, train, test):
    model = mahalpipe.fit(train, model={"estimator": estimator})
    scores = model.score(test, output={"extra": ["log10_p_value"]})
    return np.nan_to_num(-scores["log10_p_value"].to_numpy(), posinf=1e300)


def forest(train, test):
    return -IsolationForest(random_state=0).fit(train).score_samples(test)


def neighbours(train, test):
    """The distance to the fifth nearest, on standardised features."""
    scaler = StandardScaler().fit(train)
    search = NearestNeighbors(n_neighbors=5 + (train is test)).fit(scaler.transform(train))
    return search.kneighbors(scaler.transform(test))[0][:, -1]


METHODS = {f"`{name}`": partial(ours, name) for name in ("auto", "mcd", "mixture")}
METHODS |= {"IsolationForest": forest, "Nearest neighbours": neighbours}


def areas(method, rows, odd):
    ordinary = np.random.default_rng(0).permutation(np.flatnonzero(~odd))
    fitted = np.isin(np.arange(len(odd)), ordinary[: len(ordinary) // 2])
    clean = roc_auc_score(odd[~fitted], method(rows[fitted], rows[~fitted]))
    return clean, roc_auc_score(odd, method(rows, rows))


if __name__ == "__main__":
    warnings.simplefilter("ignore", mahalpipe.DataWarning)
    tables = list(map(np.load, sorted(Path(sys.argv[1]).glob("*.npz"))))
    print(f"| Mean AUC on {len(tables)} tables | Clean | Dirty |\n|---|---|---|")
    for name, method in METHODS.items():
        found = [areas(method, each["X"].astype(float), each["y"].astype(bool)) for each in tables]
        print("| {} | {:.1f} | {:.1f} |".format(name, *100 * np.mean(found, axis=0)), flush=True)

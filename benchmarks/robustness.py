"""How near and how tight a cluster `mcd` can still find: python benchmarks/robustness.py

The cluster is shifted along a random direction, by a multiple of the cutoff at alpha 0.01.
"""

import numpy as np
from scipy.stats import chi2

import mahalpipe

from timing import header, row

ROWS, TRIALS, SHIFTS = 20_000, 3, (1.5, 2, 3, 5, 10, 30)


def found(n_features, share, spread, shift, seed):
    rng = np.random.default_rng(seed)
    rows, direction = rng.normal(size=(ROWS, n_features)), rng.normal(size=n_features)
    direction *= shift * chi2.isf(0.01, n_features) ** 0.5 / np.linalg.norm(direction)
    bad = int(share * ROWS)
    rows[:bad] = spread * rows[:bad] + direction
    rows = rows @ (np.eye(n_features) + rng.normal(size=(n_features,) * 2) / 2 / n_features**0.5)
    return mahalpipe.fit(rows, model={"estimator": "mcd"}).score(rows[:bad])["is_outlier"].mean()


def least_shift(*case):
    """From which 99% of the cluster is found in every trial."""
    least = f"over {SHIFTS[-1]}"
    for shift in reversed(SHIFTS):
        if any(found(*case, shift, seed) < 0.99 for seed in range(TRIALS)):
            break
        least = shift
    return least


if __name__ == "__main__":
    spreads = (1, 0.1, 0.001)
    header("Features", "Cluster's share", *(f"Spread {spread}" for spread in spreads))
    for n_features in (4, 16):
        for share in (0.1, 0.2, 0.3, 0.4):
            row(n_features, f"{share:.0%}", *(least_shift(n_features, share, s) for s in spreads))

"""The share of clean rows that are flagged, for each estimator, layout and size of fit.

    python benchmarks/calibration.py [ESTIMATOR ...]

Every cell averages over many fits, until about 300 flags are expected among its fitted rows.
The estimators that search stop at 300 fits.
"""

import argparse
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
import pyarrow as pa

import mahalpipe

from timing import header, row

N_FEATURES = 8
N_STRATA = 5
ESTIMATORS = ("auto", "sample", "mcd", "mixture", "ledoit_wolf", "oas", "diagonal", "identity")
ROWS_PER_FEATURE = (2, 5, 10, 50, 1000)
LAYOUTS = {
    "plain": {},
    "groups": {"group_by": "stratum"},
    "classes": {"classify": {"label": "stratum"}},
    "weights": {},
    "gaps": {},
}


def gaussian_table(rng, mixing, n_rows):
    """`n_rows` of each stratum, with the strata far apart."""
    strata = np.arange(n_rows * len(mixing)) % len(mixing)
    values = np.einsum("nij,nj->in", mixing[strata], rng.normal(size=(len(strata), N_FEATURES)))
    return values + 30 * strata, strata


def flagged_shares(cell):
    """Percentages of the fitted rows and of new rows."""
    warnings.simplefilter("ignore")
    estimator, layout, rows_per_feature = cell
    n_rows = rows_per_feature * N_FEATURES
    n_strata = N_STRATA if LAYOUTS[layout] else 1
    rng = np.random.default_rng([rows_per_feature, len(layout)])
    shares = []
    n_fits = max(30_000 // (n_rows * n_strata), 3)
    for _ in range(min(n_fits, 300) if estimator in ("mcd", "mixture") else n_fits):
        # The strata share much of their correlations, and differ in scale.
        noise = rng.normal(size=(n_strata + 1, N_FEATURES, N_FEATURES)) / N_FEATURES**0.5
        scales = np.exp(0.3 * rng.normal(size=(n_strata, 1, 1)))
        mixing = scales * (np.eye(N_FEATURES) + noise[0] / 2 + noise[1:] / 6)
        tables = []
        for size in (n_rows, max(n_rows, 1000 // n_strata)):
            values, strata = gaussian_table(rng, mixing, size)
            if layout == "gaps":
                values[rng.random(values.shape) < 0.05] = np.nan
            columns = {f"x{place}": feature for place, feature in enumerate(values)}
            weights = rng.integers(1, 6, len(strata))
            tables.append(pa.table(columns | {"stratum": strata, "weight": weights}))
        settings = {"estimator": estimator, "weights": "weight" if layout == "weights" else None}
        model = mahalpipe.fit(tables[0], features="x*", model=settings, **LAYOUTS[layout])
        shares.append([share_flagged(model, table) for table in tables])
    return 100 * np.mean(shares, axis=0)


def share_flagged(model, table):
    return model.score(table)["is_outlier"].drop_null().to_numpy().mean()


def far_tail(law):
    """Flags at alpha 0.0001 among new rows, as a multiple of that, for each of five fits."""
    rng = np.random.default_rng(0)
    draw = {
        "Gaussian": lambda n: rng.normal(size=(n, 5)),
        "t, 5 degrees": lambda n: rng.normal(size=(n, 5)) / np.sqrt(rng.chisquare(5, (n, 1)) / 5),
        "lognormal": lambda n: rng.lognormal(size=(n, 5)),
    }[law]
    models = (mahalpipe.fit(draw(100_000), outliers={"alpha": 1e-4}) for _ in range(5))
    return [model.score(draw(3_000_000))["is_outlier"].mean() / 1e-4 for model in models]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("estimators", nargs="*", default=ESTIMATORS)
    estimators = parser.parse_args().estimators
    header("Estimator", "Layout", *(f"{size:,}" for size in ROWS_PER_FEATURE))
    with ProcessPoolExecutor() as pool:
        found = pool.map(flagged_shares, product(estimators, LAYOUTS, ROWS_PER_FEATURE))
        for estimator, layout in product(estimators, LAYOUTS):
            cells = ("{:.1f}, {:.1f}".format(*next(found)) for _ in ROWS_PER_FEATURE)
            row(f"`{estimator}`", layout, *cells)
    header("Rows", "Flagged at alpha 0.0001, over alpha: least and most of five fits")
    for law in ("Gaussian", "t, 5 degrees", "lognormal"):
        ratios = far_tail(law)
        row(law, f"{min(ratios):.2f}, {max(ratios):.2f}")


if __name__ == "__main__":
    main()

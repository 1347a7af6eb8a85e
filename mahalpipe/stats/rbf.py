"""Weighted sums of RBF kernels around landmarks, and shorter sums that stand in for them."""

from collections.abc import Callable

import numpy as np

from mahalpipe.stats import duels
from mahalpipe.stats.arrays import Floats, Ints, scratch, spans, squared_lengths

_TILE_ROWS = 1024
_TILE_LANDMARKS = 256
_RIDGE = 1e-10  # of the mean diagonal: landmarks may coincide


def kernel_sums(landmarks: Floats, weights: Floats, values: Floats, gamma: float) -> Floats:
    """(n_sums, n_rows), for `weights` of (n_sums, n_landmarks). The others have features first."""
    sums = np.zeros((len(weights), values.shape[1]))
    for rows in spans(values.shape[1], _TILE_ROWS):
        for run in spans(landmarks.shape[1], _TILE_LANDMARKS):
            sums[:, rows] += weights[:, run] @ _kernel(landmarks[:, run], values[:, rows], gamma)
    return sums


def pair_sums(
    landmarks: Floats, weights: Floats, class_sizes: Ints, values: Floats, gamma: float
) -> Floats:
    """(n_pairs, n_rows), for landmarks in order of class, each with a weight for every rival."""
    n_classes = len(class_sizes)
    sums = np.zeros((n_classes * (n_classes - 1) // 2, values.shape[1]))
    for code, stop in enumerate(np.cumsum(class_sizes)):
        own = slice(stop - class_sizes[code], stop)
        places = duels.places(code, n_classes)
        sums[places] += kernel_sums(landmarks[:, own], weights[:, own], values, gamma)
    return sums


def choose_landmarks(values: Floats, n_landmarks: int, seed: int) -> Floats:
    """Cluster centres, which cover the data better than as many random rows (Zhang, Tsang and
    Kwok, 2008). A few rounds of k-means are enough."""
    chosen = np.random.default_rng(seed).permutation(values.shape[1])[:n_landmarks]
    centres = values[:, chosen]
    for _ in range(5):
        offsets = squared_lengths(centres) / 2
        tiles = (values[:, rows] for rows in spans(values.shape[1], _TILE_ROWS))
        nearest = np.concatenate([(tile.T @ centres - offsets).argmax(axis=1) for tile in tiles])
        sizes = np.bincount(nearest, minlength=len(chosen))
        sums = np.array([np.bincount(nearest, feature, len(chosen)) for feature in values])
        centres = np.where(sizes > 0, sums / np.maximum(sizes, 1), centres)
    return centres


def imitation(
    targets: Callable[[slice], Floats], n_sums: int, landmarks: Floats, values: Floats, gamma: float
) -> tuple[Floats, Floats]:
    """The weights and intercepts whose sums are nearest, by least squares, to the `targets` of
    each run of rows."""
    width = landmarks.shape[1] + 1
    gram = np.zeros((width, width))
    products = np.zeros((width, n_sums))
    for rows in spans(values.shape[1], _TILE_ROWS):
        kernel = _kernel(landmarks, values[:, rows], gamma)
        terms = np.vstack([kernel, np.ones(kernel.shape[1])])
        gram += terms @ terms.T
        products += terms @ targets(rows).T
    gram[np.diag_indices(width)] += _RIDGE * np.trace(gram) / width
    solved = np.linalg.solve(gram, products)
    return np.array(solved[:-1].T, np.float64, order="C"), np.array(solved[-1], np.float64)


def _kernel(landmarks: Floats, values: Floats, gamma: float) -> Floats:
    """(n_landmarks, n_rows), in a scratch buffer."""
    kernel = scratch("kernel", landmarks.shape[1], values.shape[1])
    left = np.vstack([2 * landmarks, -squared_lengths(landmarks), -np.ones(landmarks.shape[1])])
    right = np.vstack([values, np.ones(values.shape[1]), squared_lengths(values)])
    np.matmul(gamma * left.T, right, out=kernel)
    return np.exp(kernel, out=kernel)

"""Features whose inner products approximate an RBF kernel (Williams and Seeger, 2001)."""

import numpy as np

from mahalpipe.stats.arrays import Floats, scratch, squared_lengths


def rbf_kernel(landmarks: Floats, values: Floats, gamma: float) -> Floats:
    """(n_landmarks, n_rows), in a scratch buffer. Both inputs have features first."""
    kernel = scratch("kernel", landmarks.shape[1], values.shape[1])
    left = np.vstack([2 * landmarks, -squared_lengths(landmarks), -np.ones(landmarks.shape[1])])
    right = np.vstack([values, np.ones(values.shape[1]), squared_lengths(values)])
    np.matmul(gamma * left.T, right, out=kernel)
    return np.exp(kernel, out=kernel)


def choose_landmarks(values: Floats, n_landmarks: int, seed: int) -> Floats:
    """Cluster centres, which cover the data better than as many random rows (Zhang, Tsang and
    Kwok, 2008). A few rounds of k-means are enough."""
    chosen = np.random.default_rng(seed).permutation(values.shape[1])[:n_landmarks]
    centres = values[:, chosen]
    for _ in range(5):
        nearest = (values.T @ centres - squared_lengths(centres) / 2).argmax(axis=1)
        sizes = np.bincount(nearest, minlength=len(chosen))
        sums = np.array([np.bincount(nearest, feature, len(chosen)) for feature in values])
        centres = np.where(sizes > 0, sums / np.maximum(sizes, 1), centres)
    return centres


def feature_map(landmarks: Floats, gamma: float) -> Floats:
    """(n_features, n_landmarks): takes kernel values against the landmarks to the features."""
    eigenvalues, vectors = np.linalg.eigh(rbf_kernel(landmarks, landmarks, gamma))
    kept = eigenvalues > 1e-9 * eigenvalues[-1]
    return (vectors[:, kept] / np.sqrt(eigenvalues[kept])).T

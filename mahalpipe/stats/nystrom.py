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


def feature_map(landmarks: Floats, gamma: float) -> Floats:
    """(n_features, n_landmarks): takes kernel values against the landmarks to the features."""
    eigenvalues, vectors = np.linalg.eigh(rbf_kernel(landmarks, landmarks, gamma))
    kept = eigenvalues > 1e-9 * eigenvalues[-1]
    return (vectors[:, kept] / np.sqrt(eigenvalues[kept])).T

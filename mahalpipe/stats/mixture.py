"""Several Gaussians for each stratum, and how unusual a row is under them.

A row is unusual if the mixture's density is low there, or if it lies far from the stratum's core.
The second catches outliers that were numerous enough to be given a cluster.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mahalpipe.stats import quadrics
from mahalpipe.stats.arrays import (
    Columns,
    Floats,
    Ints,
    Mask,
    centred,
    complete_rows,
    diagonals,
    highest,
    ratio,
    select,
    spans,
    squared_lengths,
    stacked,
    tiles,
)
from mahalpipe.stats.blocks import Blocks

_PARTS_AT_ONCE = 1 << 17
_NEGLIGIBLE = -40.0  # the logarithm of a share of the density; `exp` is slow on far smaller ones
_DECILES = 2.563  # from the first to the last, in deviations of a Gaussian


class Placed(NamedTuple):
    """Where some rows lie in the mixtures of their strata."""

    cluster: Ints  # the most likely
    squared: Floats  # from that cluster
    measures: Floats  # (2, n_rows): -log density below the peak, and log distance from the core

    @classmethod
    def empty(cls, n_rows: int) -> Placed:
        return cls(np.zeros(n_rows, np.int16), np.empty(n_rows), np.empty((2, n_rows)))

    def put(self, rows: slice | Ints, found: Placed) -> None:
        for whole, part in zip(self, found, strict=True):
            whole[..., rows] = part


@dataclass(frozen=True, eq=False)
class Space:
    """The coordinates that clusters are in. With many features they are principal components, and
    all but the first `n_mixed` are left to one standard Gaussian."""

    origin: Floats  # (n_groups or 1, n_features)
    scale: Floats  # (n_features,): zero for a constant
    n_mixed: int
    axes: Floats | None = None  # (n_features, n_features)

    def of(self, deviations: Floats) -> Floats:
        """For (n_features, n_rows) about the origin."""
        scaled = deviations * self.scale[:, None]
        return scaled if self.axes is None else self.axes @ scaled

    def origin_of(self, code: int) -> Floats:
        return self.origin[code if len(self.origin) > 1 else 0]


@dataclass(frozen=True, eq=False)
class Mixture:
    """Each stratum's clusters, heaviest first, and after them its core."""

    space: Space
    weight: Floats  # (n_strata, n_clusters): zero where a stratum has fewer
    mean: Floats  # (n_strata, n_clusters + 1, n_mixed)
    covariance: Floats  # (n_strata, n_clusters + 1, n_mixed, n_mixed)
    middle: Floats  # (2, n_strata): the training rows' median of each of the `measures`
    spread: Floats  # likewise, from the first decile to the last

    @cached_property
    def _whitener(self) -> Floats:
        return np.linalg.inv(np.linalg.cholesky(self.covariance))

    @cached_property
    def _forms(self) -> Floats:
        """(n_strata, n_clusters + 1, n_terms): give each cluster's part of the log density, and
        then minus half the squared distance from the core."""
        forms = quadrics.coefficients(self._whitener, self.mean) * -0.5
        forms[:, :-1, 0] += self._peaks
        return forms

    @cached_property
    def _peaks(self) -> Floats:
        """(n_strata, n_clusters): each cluster's part of the log density at its own mean."""
        log_weight = np.log(
            self.weight, out=np.full(self.weight.shape, -1e300), where=self.weight > 0
        )
        return log_weight + np.log(diagonals(self._whitener[:, :-1])).sum(axis=-1)

    @cached_property
    def _highest(self) -> Floats:
        """(n_strata,): a log density that no row exceeds."""
        return np.asarray(np.logaddexp.reduce(self._peaks, axis=1))

    def unusualness(self, placed: Placed, codes: Ints) -> Floats:
        """The larger of the two measures, scaled to resemble a squared distance."""
        at = codes if len(self.weight) > 1 else [0]
        scores = ((placed.measures - self.middle[:, at]) / self.spread[:, at]).max(axis=0)
        n_features = len(self.space.scale)
        linear = 1 + scores * (_DECILES * np.sqrt(2 / n_features))
        bend = np.hypot(linear, 0.2)  # keeps it positive and rising
        return n_features / 2 * np.where(linear > 0, linear + bend, 0.04 / (bend + np.abs(linear)))

    def explaining(self, placed: Placed, codes: Ints) -> Ints:
        """Each row's cluster, or the core for a row that only the core finds unusual."""
        by_density, by_core = (placed.measures - self.middle[:, codes]) / self.spread[:, codes]
        return np.where(
            by_core > np.maximum(by_density, 0) + 1, self.weight.shape[1], placed.cluster
        )

    def place(self, columns: Columns, codes: Ints, has_gaps: bool = True) -> Placed:
        """Rows with gaps are placed by the features that they have."""
        placed = Placed.empty(len(codes))
        place_tile = self._place_in_blocks if len(self.weight) > 1 else self._place_in_runs
        for tile in tiles(columns, len(self.weight)):
            placed.put(tile, place_tile(select(columns, tile), codes[tile]))
        gapped = np.flatnonzero(~complete_rows(columns)) if has_gaps else np.zeros(0, int)
        values = stacked(select(columns, gapped))
        for (code,), missing, rows in self.cases(values, codes[gapped]):
            squared, peaks = self._marginal(code, values[:, rows], missing)
            cluster = (peaks[:, None] - squared[:-1] / 2).argmax(axis=0)
            own = squared[cluster, np.arange(len(cluster))]
            # As unusual as they would be with every feature.
            n_features = len(missing)
            n_present = max(n_features - int(missing.sum()), 1)
            whole = n_features + (squared - n_present) * np.sqrt(n_features / n_present)
            parts = np.append(self._peaks[code], 0.0)[:, None] - np.maximum(whole, squared) / 2
            found = self._reduced(parts[None], np.array([code]))
            placed.put(gapped[rows], Placed(cluster, own, found.measures[:, 0]))
        return placed

    def _place_in_runs(self, columns: Columns, codes: Ints) -> Placed:
        placed = Placed.empty(len(codes))
        standard = self.space.of(centred(columns, self.space.origin[0]))
        for rows in spans(len(codes), self._run_length):
            found = self._reduced(self._parts(standard[:, None, rows], codes[:1]), codes[:1])
            placed.put(rows, Placed(found.cluster[0], found.squared[0], found.measures[:, 0]))
        return placed

    def _place_in_blocks(self, columns: Columns, codes: Ints) -> Placed:
        blocks = Blocks(codes, len(self.weight))
        packed = blocks.pack(columns)
        origin = self.space.origin
        packed -= origin.T[:, blocks.codes if len(origin) > 1 else [0], None]
        standard = self.space.of(packed.reshape(len(packed), -1)).reshape(packed.shape)
        parts = [
            self._reduced(self._parts(standard[:, run], blocks.codes[run]), blocks.codes[run])
            for run in spans(len(blocks.codes), self._run_length // blocks.width)
        ]
        cluster, squared, measures = (
            np.concatenate(each, axis=-2) for each in zip(*parts, strict=True)
        )
        unpack = blocks.unpack
        return Placed(unpack(cluster), unpack(squared), np.array(list(map(unpack, measures))))

    @property
    def _run_length(self) -> int:
        return max(_PARTS_AT_ONCE // self.mean.shape[1], 256)

    def _parts(self, standard: Floats, codes: Ints) -> Floats:
        """The `_forms` (n_blocks, n_clusters + 1, width) of rows (n_features, n_blocks, width)."""
        n_mixed = self.space.n_mixed
        parts = quadrics.evaluate(self._forms[codes], standard[:n_mixed])
        if n_mixed < len(standard):
            parts -= squared_lengths(standard[n_mixed:].transpose(1, 0, 2))[:, None] / 2
        return parts

    def _reduced(self, parts: Floats, codes: Ints) -> Placed:
        best, shares = _shares(parts[:, :-1])
        cluster = highest(shares)[1]
        own = 2 * np.abs(self._peaks[codes[:, None], cluster] - best)
        below_peak = self._highest[codes, None] - best - np.log(shares.sum(axis=1), dtype=float)
        return Placed(cluster, own, np.array([below_peak, np.log1p(2 * np.abs(parts[:, -1]))]))

    def log_densities(self, columns: Columns) -> Floats:
        """(n_strata, n_rows), up to a constant per row. The strata must share their origin."""
        n_strata, n_clusters = self.weight.shape
        standard = self.space.of(centred(columns, self.space.origin[0]))[: self.space.n_mixed]
        densities = np.empty((n_strata, standard.shape[1]))
        forms = self._forms[:, :-1].reshape(1, n_strata * n_clusters, -1)
        for rows in spans(standard.shape[1], max(_PARTS_AT_ONCE // forms.shape[1], 256)):
            [parts] = quadrics.evaluate(forms, standard[:, None, rows])
            best, shares = _shares(parts.reshape(n_strata, n_clusters, -1))
            densities[:, rows] = best + np.log(shares.sum(axis=1), dtype=float)
        gapped = np.flatnonzero(~complete_rows(columns))
        values = stacked(select(columns, gapped))
        for _, missing, among in self.cases(values):
            for code in range(n_strata):
                squared, peaks = self._marginal(code, values[:, among], missing)
                parts = peaks[:, None] - squared[:-1] / 2
                densities[code, gapped[among]] = np.logaddexp.reduce(parts)
        return densities

    def cases(self, values: Floats, *codes: Ints) -> Iterator[tuple[list[int], Mask, Ints]]:
        """Runs of the rows that share their codes and their gaps: those, and the rows."""
        if not values.shape[1]:
            return
        missing = ~np.isfinite(values) & (self.space.scale > 0)[:, None]
        keys = np.vstack([*codes, np.packbits(missing, axis=0)])
        order = np.lexsort(keys)
        step = max((1 << 21) // (self.mean.shape[1] * len(values)), 1)
        for rows in np.split(order, 1 + np.flatnonzero(np.diff(keys[:, order]).any(axis=0))):
            for run in spans(len(rows), step):
                yield [int(each[rows[0]]) for each in codes], missing[:, rows[0]], rows[run]

    def _whitened(self, code: int, clusters: slice, vectors: Floats) -> Floats:
        """(n_clusters, n_features, n_vectors), for vectors about the origin."""
        standard = self.space.of(vectors)
        mixed = self._whitener[code, clusters] @ standard[: self.space.n_mixed]
        rest = standard[self.space.n_mixed :]
        return np.concatenate([mixed, np.broadcast_to(rest, (len(mixed), *rest.shape))], axis=1)

    def _residuals(
        self, code: int, clusters: slice, values: Floats, missing: Mask
    ) -> tuple[Floats, Floats, Floats]:
        """The whitened rows, less all that the missing features could explain; a basis of that;
        and the triangular factor that goes with the basis."""
        deviations = values - self.space.origin_of(code)[:, None]
        known = np.clip(np.where(np.isfinite(deviations), deviations, 0.0), -1e100, 1e100)
        residuals = self._whitened(code, clusters, known)
        means = self._whitener[code, clusters] @ self.mean[code, clusters, :, None]
        residuals[:, : self.space.n_mixed] -= means
        gaps = np.arange(len(missing))[:, None] == np.flatnonzero(missing)
        basis, triangle = np.linalg.qr(self._whitened(code, clusters, gaps * 1.0))
        return residuals - basis @ (basis.transpose(0, 2, 1) @ residuals), basis, triangle

    def _marginal(self, code: int, values: Floats, missing: Mask) -> tuple[Floats, Floats]:
        """Squared distances (n_clusters + 1, n_rows) and peaks, on the features that are there."""
        residuals, _, triangle = self._residuals(code, slice(None), values, missing)
        widening = np.log(np.abs(diagonals(triangle[:-1]))).sum(axis=1)
        return squared_lengths(residuals), self._peaks[code] - widening

    def explain(self, values: Floats, codes: Ints, clusters: Ints) -> tuple[Floats, Floats]:
        """(n_rows, n_features): the root of each feature's share of the squared distance from the
        row's cluster, and its expected value there."""
        root = np.empty(values.T.shape)
        expected = np.empty(values.T.shape)
        for (code, cluster), missing, rows in self.cases(values, codes, clusters):
            one = slice(cluster, cluster + 1)
            own = values[:, rows]
            [residuals], [basis], _ = self._residuals(code, one, own, missing)
            [whitener] = self._whitened(code, one, np.eye(len(values)))
            whitener -= basis @ (basis.T @ whitener)
            precision = squared_lengths(whitener) * ~missing
            pull = residuals.T @ whitener
            root[rows] = ratio(np.abs(pull), np.sqrt(precision))
            # Apart, so that a huge value cannot round away what the others predict of it.
            leading = np.arange(len(own))[:, None] == root[rows].argmax(axis=1)
            tamed = np.where(leading, self.space.origin_of(code)[:, None], own)
            [residuals], *_ = self._residuals(code, one, tamed, missing)
            pull = np.where(leading.T, residuals.T @ whitener, pull)
            expected[rows] = tamed.T - ratio(pull, precision)
        return root, expected

    def shadows(self, code: int, axes: Floats) -> tuple[Floats, Floats]:
        """The means and covariances of a stratum's clusters along these axes of the features."""
        space = self.space
        along: Floats = axes * ratio(1.0, space.scale)
        along = along if space.axes is None else np.linalg.solve(space.axes.T, along.T).T
        mixed, rest = np.hsplit(along, [space.n_mixed])
        used = np.flatnonzero(self.weight[code])
        means = self.mean[code, used] @ mixed.T + axes @ space.origin_of(code)
        return means, mixed @ self.covariance[code, used] @ mixed.T + rest @ rest.T


@np.errstate(over="ignore")
def _shares(parts: Floats) -> tuple[Floats, Floats]:
    """The highest logarithm along the middle axis, and each part beside that one. Those are in
    float32, whose `exp` is several times faster, and they change only a density's seventh digit."""
    best = parts.max(axis=1)
    shares = np.subtract(parts, best[:, None], out=np.empty(parts.shape, np.float32))
    return best, np.exp(np.maximum(shares, _NEGLIGIBLE, out=shares), out=shares)

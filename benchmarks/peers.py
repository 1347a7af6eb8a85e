"""What a careful user would write instead: peers.py NAME INPUT OUTPUT [OPTIONS AS JSON].

Each fits on every row and writes every row's scores. Each imports only what it needs.
"""

import json
import sys
from pathlib import Path

import numpy as np


class Input:
    """The files, one at a time, as Polars frames."""

    def __init__(self, folder, options):
        import polars as pl

        self.pl, self.options = pl, options
        self.files = sorted(Path(folder).rglob("*.*"))
        first = self.files[0]
        scan = pl.scan_csv(first) if "csv" in options else pl.scan_parquet(first)
        self.names = scan.collect_schema().names()
        self.features = [name for name in self.names if name.startswith("x")]
        self.kept = self.names if options.get("keep_all") else ["id"]

    def frames(self, others):
        pl, columns = self.pl, list(dict.fromkeys([*others, *self.features]))
        for file in self.files:
            if "csv" in self.options:
                yield from pl.scan_csv(file).select(columns).collect_batches(chunk_size=500_000)
                continue
            frame = pl.read_parquet(file, columns=columns)
            yield (
                frame.filter(pl.sql_expr(self.options["where"]))
                if "where" in self.options
                else frame
            )

    def matrix(self, frame, **layout):
        derived = [self.pl.sql_expr(text) for text in self.options.get("expressions", [])]
        return frame.select(
            *self.features, *(e.alias(f"_{n}") for n, e in enumerate(derived))
        ).to_numpy(**layout)


class Sums:
    """Running sums about the first chunk's mean, which keeps them from cancelling."""

    def __init__(self, rows):
        self.origin, self.n, self.linear, self.quadratic = rows.mean(0, dtype=float), 0, 0, 0

    def add(self, rows):
        deviations = rows - self.origin
        self.n += len(rows)
        self.linear += deviations.sum(0)
        self.quadratic += deviations.T @ deviations

    def finish(self):
        offset = self.linear / self.n
        self.mean = self.origin + offset
        self.covariance = (self.quadratic - self.n * np.outer(offset, offset)) / (self.n - 1)
        self.precision = np.linalg.inv(self.covariance)
        return self

    def squared(self, rows):
        deviations = rows - self.mean
        return np.einsum("nf,nf->n", deviations @ self.precision, deviations)


def fit(source, key=None):
    sums = {}
    for frame in source.frames([key] if key else []):
        frame = frame.drop_nulls() if source.options.get("nulls") else frame
        for name, part in (
            frame.partition_by(key, as_dict=True, include_key=False) if key else {(0,): frame}
        ).items():
            rows = part.to_numpy() if key else source.matrix(part)
            if name[0] not in sums:
                sums[name[0]] = Sums(rows)
            sums[name[0]].add(rows)
        rows = None  # freed before the next file is read
    return {name: each.finish() for name, each in sums.items()}


def flags(squared, dof):
    from scipy.special import chdtrc

    p_value = chdtrc(dof, squared)
    return {"mahalanobis": np.sqrt(squared), "p_value": p_value, "is_outlier": p_value < 0.01}


def save(source, frame, columns, output, number):
    frame = frame.select(source.kept).with_columns(**columns)
    frame.write_parquet(f"{output}/{number:05}.parquet")


def outliers(source, output):
    model, options = fit(source)[0], source.options
    cutoff = whole_input_cutoff(source, model) if options.keys() & {"top", "fdr"} else None
    for number, frame in enumerate(source.frames(source.kept)):
        rows = source.matrix(frame)
        squared, dof = model.squared(rows), rows.shape[1]
        if options.get("partial"):
            dof = np.full(len(rows), dof)
            fill_in_partial(model, rows, squared, dof)
        columns = flags(squared, dof)
        if cutoff is not None:
            columns["is_outlier"] = squared >= cutoff
        if "reasons" in options:
            columns["reasons"] = leading_features(model, rows, columns["is_outlier"])
        del rows
        save(source, frame, columns, output, number)


def whole_input_cutoff(source, model):
    from scipy.special import chdtrc, chdtri

    squared = np.concatenate([model.squared(source.matrix(frame)) for frame in source.frames([])])
    if top := source.options.get("top"):
        return np.partition(squared, -top)[-top]
    rate, dof = source.options["fdr"], len(model.mean)
    ordered = np.sort(squared[squared >= chdtri(dof, rate)])[::-1]
    passing = chdtrc(dof, ordered) <= rate * np.arange(1, len(ordered) + 1) / len(squared)
    return ordered[passing].min(initial=np.inf)


def fill_in_partial(model, rows, squared, dof):
    gapped = np.flatnonzero(np.isnan(squared))
    patterns = np.isnan(rows[gapped]) @ (1 << np.arange(rows.shape[1]))
    order = np.argsort(patterns)
    for members in np.split(gapped[order], np.flatnonzero(np.diff(patterns[order])) + 1):
        has = ~np.isnan(rows[members[0]])
        deviations = rows[members][:, has] - model.mean[has]
        precision = np.linalg.inv(model.covariance[np.ix_(has, has)])
        squared[members], dof[members] = (
            np.einsum("nf,nf->n", deviations, deviations @ precision),
            has.sum(),
        )


def leading_features(model, rows, flagged):
    """Only the first of each outlier: less than we give."""
    pull = (rows[flagged] - model.mean) @ model.precision
    leading = np.full(len(rows), -1)
    leading[flagged] = (pull**2 / np.diag(model.precision)).argmax(axis=1)
    return leading


def groups(source, output, follow=None):
    """`follow(device, squared)` gives the moving average of a device's next rows."""
    models = fit(source, "device")
    for number, frame in enumerate(source.frames(["id", "device"])):
        rows = source.matrix(frame, order="c")
        squared, smoothed = np.empty((2, len(frame)))
        found = frame.select("device").with_row_index("row").group_by("device").agg("row")
        ends = found["row"].list.len().cum_sum().to_numpy()
        for name, members in zip(
            found["device"], np.split(found["row"].explode().to_numpy(), ends[:-1]), strict=True
        ):
            squared[members] = own = models[name].squared(rows[members])
            if follow:
                smoothed[members] = follow(name, own)
        columns = flags(squared, rows.shape[1]) | ({"smoothed": smoothed} if follow else {})
        save(source, frame, columns, output, number)


def monitoring(source, output):
    """It gives the average no p-value, and finds no events."""
    from scipy.signal import lfilter

    states = {}

    def follow(device, squared):
        state = states.get(device, [0.85 * np.log(len(source.features))])
        averages, states[device] = lfilter([0.15], [1, -0.85], np.log(squared), zi=state)
        return np.exp(averages / 2)

    groups(source, output, follow)


def likelihood(source, output):
    labels, models = zip(*fit(source, "label").items(), strict=True)
    volumes = np.array([[np.linalg.slogdet(model.covariance)[1]] for model in models])
    log_counts = np.log([[model.n] for model in models])
    for number, frame in enumerate(source.frames(["id"])):
        rows = source.matrix(frame)
        deviance = np.stack([model.squared(rows) for model in models]) + (volumes - 2 * log_counts)
        odds = np.exp(0.5 * (deviance.min(axis=0) - deviance))
        columns = {
            "predicted_class": np.array(labels)[deviance.argmin(axis=0)],
            "class_probability": 1 / odds.sum(axis=0),
        }
        save(source, frame, columns, output, number)


def robust(source, output):
    """scikit-learn's MCD cannot take millions of rows, so it is fitted on 50,000."""
    from sklearn.covariance import MinCovDet

    frame = source.pl.read_parquet(source.files, columns=["id", *source.features])
    rows = source.matrix(frame)
    estimator = MinCovDet(random_state=0).fit(rows[:: -(-len(rows) // 50_000)])
    save(source, frame, flags(estimator.mahalanobis(rows), rows.shape[1]), output, 0)


def svm(source, output):
    """LIBLINEAR at its fastest, which is the squared hinge."""
    from sklearn.svm import LinearSVC

    frame = source.pl.read_parquet(source.files)
    rows = source.matrix(frame)
    rows = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    predicted = LinearSVC().fit(rows, frame["label"].to_numpy()).predict(rows)
    save(source, frame, {"predicted_class": predicted}, output, 0)


def forest(source, output):
    from joblib import parallel_backend
    from sklearn.ensemble import IsolationForest

    frame = source.pl.read_parquet(source.files, columns=["id", *source.features])
    rows = source.matrix(frame)
    estimator = IsolationForest(random_state=0, n_jobs=-1).fit(rows[:: -(-len(rows) // 50_000)])
    with parallel_backend("threading", n_jobs=-1):
        save(source, frame, {"score": -estimator.score_samples(rows)}, output, 0)


if __name__ == "__main__":
    name, folder, output, options = sys.argv[1:]
    Path(output).mkdir(parents=True)
    peers = (outliers, groups, monitoring, likelihood, robust, forest, svm)
    {each.__name__: each for each in peers}[name](Input(folder, json.loads(options)), output)

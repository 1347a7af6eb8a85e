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
        self.remote = {"storage_options": options["s3"]} if "s3" in options else {}
        if self.remote:
            self.files = [f"{folder}/{name}" for name in options["names"]]
        else:
            self.files = sorted(Path(folder).rglob("*.*"))
        first = self.files[0]
        scan = pl.scan_csv(first) if "csv" in options else pl.scan_parquet(first, **self.remote)
        self.names = scan.collect_schema().names()
        self.features = [name for name in self.names if name.startswith("x")]
        self.kept = self.names if options.get("keep_all") else ["id"]

    def frames(self, others):
        pl, columns = self.pl, list(dict.fromkeys([*others, *self.features]))
        for file in self.files:
            if "csv" in self.options:
                yield from pl.scan_csv(file).select(columns).collect_batches(chunk_size=500_000)
                continue
            frame = pl.read_parquet(file, columns=columns, **self.remote)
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
    frame.write_parquet(f"{output}/{number:05}.parquet", **source.remote)


def outliers(source, output):
    model, options = fit(source)[0], source.options
    cutoff = whole_input_cutoff(source, model) if options.keys() & {"top", "fdr"} else None
    for number, frame in enumerate(source.frames(source.kept)):
        rows = source.matrix(frame)
        squared, dof = model.squared(rows), rows.shape[1]
        if options.get("partial"):
            dof = np.full(len(rows), dof)
            fill_in_partial(model, rows, squared, dof)
        columns = (
            exact_flags(squared, dof, model.n) if options.get("exact") else flags(squared, dof)
        )
        if cutoff is not None:
            columns["is_outlier"] = squared >= cutoff
        if "extra" in options:
            columns |= extra_columns(options["extra"], model, rows, columns)
        del rows
        save(source, frame, columns, output, number)


def exact_flags(squared, dof, n):
    from scipy.special import betainc

    p_value = betainc((n - dof - 1) / 2, dof / 2, 1 - squared * n / (n - 1) ** 2)
    return {"mahalanobis": np.sqrt(squared), "p_value": p_value, "is_outlier": p_value < 0.01}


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


def extra_columns(name, model, rows, columns):
    if name == "mahalanobis_sq":
        return {name: columns["mahalanobis"] ** 2}
    if name == "log10_p_value":
        return {name: np.log10(columns["p_value"])}
    if name == "euclidean":
        return {name: np.linalg.norm(rows - model.mean, axis=1)}
    if name == "components":
        first, second = np.linalg.eigh(model.covariance)[1].T[:-3:-1] @ (rows - model.mean).T
        return {"pc1": first, "pc2": second}
    # For reasons, only the leading feature of each outlier: less than we give.
    sd, flagged = np.sqrt(np.diag(model.covariance)), columns["is_outlier"]
    values, vectors = np.linalg.eigh(model.covariance / np.outer(sd, sd))
    shares = ((rows[flagged] - model.mean) / sd @ (vectors / np.sqrt(values)) @ vectors.T) ** 2
    leading = np.full(len(rows), -1)
    leading[flagged] = shares.argmax(axis=1)
    return {name: leading}


def groups(source, output):
    models = fit(source, "device")
    for number, frame in enumerate(source.frames(["id", "device"])):
        rows, squared = source.matrix(frame, order="c"), np.empty(len(frame))
        found = frame.select("device").with_row_index("row").group_by("device").agg("row")
        ends = found["row"].list.len().cum_sum().to_numpy()
        for name, members in zip(
            found["device"], np.split(found["row"].explode().to_numpy(), ends[:-1]), strict=True
        ):
            squared[members] = models[name].squared(rows[members])
        save(source, frame, flags(squared, rows.shape[1]), output, number)


def likelihood(source, output):
    labels, models = zip(*fit(source, "label").items(), strict=True)
    volumes = np.array([[np.linalg.slogdet(model.covariance)[1]] for model in models])
    for number, frame in enumerate(source.frames(["id"])):
        rows = source.matrix(frame)
        deviance = np.stack([model.squared(rows) for model in models]) + volumes
        odds = np.exp(0.5 * (deviance.min(axis=0) - deviance))
        columns = {
            "predicted_class": np.array(labels)[deviance.argmin(axis=0)],
            "class_probability": 1 / odds.sum(axis=0),
        }
        if source.options.get("extras"):
            tables = {
                "class_distances": np.sqrt(deviance - volumes),
                "class_probabilities": odds / odds.sum(axis=0),
            }
            for name, table in tables.items():
                columns[name] = source.pl.DataFrame(
                    dict(zip(map(str, labels), table, strict=True))
                ).to_struct()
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


def floor(folder, output):
    """No statistics: the features decoded twice, and three columns written."""
    from concurrent.futures import ThreadPoolExecutor

    import pyarrow as pa
    import pyarrow.parquet as pq

    files = sorted(Path(folder).iterdir())
    features = [name for name in pq.read_schema(files[0]).names if name.startswith("x")]

    def decode(file, columns):
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        return [
            b.select(range(len(columns) > len(features) and 3))
            for b in parquet.iter_batches(1 << 17, None, columns, False)
        ]

    def rewrite(file):
        table = pa.Table.from_batches(decode(file, ["id", *features]))
        pq.write_table(table, Path(output) / file.name, compression="none", use_dictionary=False)

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        list(pool.map(lambda file: len(decode(file, features)), files))
        list(pool.map(rewrite, files))


if __name__ == "__main__":
    name, folder, output, *rest = sys.argv[1:]
    if "://" not in output:
        Path(output).mkdir(parents=True)
    if name == "floor":
        floor(folder, output)
    else:
        peer = {each.__name__: each for each in (outliers, groups, likelihood, robust, svm)}[name]
        peer(Input(folder, json.loads(rest[0]) if rest else {}), output)

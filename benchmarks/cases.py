"""The jobs that are timed, each with the peer that does the same."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    name: str
    shape: str
    keys: dict = field(default_factory=dict)  # of our job
    peer: str = "outliers"
    options: dict = field(default_factory=dict)  # of the peer
    target: tuple[float, int] | None = None  # times faster, and peak megabytes
    interface: str = "cli"


CLASSES = {"classify": {"label": "label"}}
GROUPS = {"group_by": ["device"]}
DEFAULTS = {"output": {"keep": "all", "report": True}, "outliers": {"p_values": "auto"}}
EXPRESSIONS = ["ln(abs(x0) + 1)", "x1 * x2"]

CASES = [
    Case("tall", "tall", target=(3, 450)),
    Case("sensor", "sensor", target=(3, 450)),
    Case("wide", "wide", target=(2, 1000)),
    Case("crumbs", "crumbs", target=(2, 450)),
    Case("groups", "groups", GROUPS, "groups", target=(2, 450)),
    Case("likelihood", "tall", CLASSES, "likelihood", target=(3, 450)),
    Case("mcd", "tall", {"model": {"estimator": "mcd"}}, "robust", target=(4, 600)),
    Case(
        "svm", "binary", {"classify": {"label": "label", "method": "svm"}}, "svm", target=(4, 600)
    ),
    Case("slab", "slab", target=(2, 450)),
    Case("plain", "mixed"),
    Case("from Python", "mixed", interface="python"),
    Case("as a flow", "mixed", interface="flow"),
    Case("defaults", "mixed", DEFAULTS, options={"keep_all": True}),
    Case("small", "small", DEFAULTS, options={"keep_all": True}),
    *(Case(shape, shape) for shape in ("float32", "integers", "zstd", "narrow", "odd", "thousand")),
    Case("4,000 partitions", "folders"),
    Case("nulls", "nulls", options={"nulls": True}),
    Case(
        "partial",
        "nulls",
        {"outliers": {"missing": "partial"}},
        options={"nulls": True, "partial": True},
    ),
    Case("long strings", "strings", {"output": {"keep": "all"}}, options={"keep_all": True}),
    Case(
        "where",
        "mixed",
        {"input": {"where": "x0 > x1 OR x2 > x3"}},
        options={"where": "x0 > x1 OR x2 > x3"},
    ),
    Case(
        "expressions",
        "mixed",
        {"features": ["x*", *({f"f{n}": text} for n, text in enumerate(EXPRESSIONS))]},
        options={"expressions": EXPRESSIONS},
    ),
    *(
        Case(extra, "mixed", {"output": {"extra": [extra]}}, options={"extra": extra})
        for extra in ("mahalanobis_sq", "log10_p_value", "euclidean", "reasons")
    ),
    Case(
        "components",
        "mixed",
        {"output": {"extra": ["components"]}, "model": {"pca": 2}},
        options={"extra": "components"},
    ),
    Case("exact", "odd", {"outliers": {"p_values": "exact"}}, options={"exact": True}),
    Case("top", "mixed", {"outliers": {"top": 1000}}, options={"top": 1000}),
    Case("fdr", "mixed", {"outliers": {"fdr": 0.05}}, options={"fdr": 0.05}),
    Case("processes", "mixed", {"engine": {"scheduler": "processes"}}),
    Case("S3", "mixed", interface="s3"),
    Case("100 classes", "many_classes", CLASSES, "likelihood"),
    Case("200-feature classes", "wide_classes", CLASSES, "likelihood"),
    Case(
        "class extras",
        "many_classes",
        CLASSES | {"output": {"extra": ["class_distances", "class_probabilities"]}},
        "likelihood",
        {"extras": True},
    ),
    Case("50,000 groups", "many_groups", GROUPS, "groups"),
    Case("2 GB CSV", "csv", options={"csv": True}),
]

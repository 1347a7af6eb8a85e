"""The jobs that are timed, each with the peer that does the same."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    name: str
    shape: str
    keys: dict = field(default_factory=dict)  # of our job
    peer: str = "outliers"
    options: dict = field(default_factory=dict)  # of the peer
    interface: str = "cli"


CLASSES = {"classify": {"label": "label"}}
GROUPS = {"group_by": ["device"]}
KEEP_ALL = {"output": {"keep": "all"}}
ALL_KEPT = {"keep_all": True}
EXPRESSIONS = ["ln(abs(x0) + 1)", "x1 * x2"]
WHERE = "x0 > x1 OR x2 > x3"

CASES = [
    Case("Outliers", "tall"),
    Case("Rounded readings", "sensor"),
    Case("One row group", "slab"),
    Case("256 features", "wide"),
    Case("4,000 tiny files", "crumbs"),
    Case("4,000 tiny partitions", "folders"),
    Case("2,000 groups", "groups", GROUPS, "groups"),
    Case("2,000 groups in time order", "groups", GROUPS | {"time": "id"}, "monitoring"),
    Case("8 classes", "tall", CLASSES, "likelihood"),
    Case("MCD", "tall", {"model": {"estimator": "mcd"}}, "robust"),
    Case("Mixture", "tall", {"model": {"estimator": "mixture"}}, "forest"),
    Case("Linear SVM", "binary", {"classify": {"label": "label", "method": "svm"}}, "svm"),
    Case("A smaller table", "mixed"),
    Case("The same, from Python", "mixed", interface="python"),
    Case("The same, as a flow", "mixed", interface="flow"),
    Case("The same, in processes", "mixed", {"engine": {"scheduler": "processes"}}),
    Case("Every column carried", "mixed", KEEP_ALL, options=ALL_KEPT),
    Case("Long text carried", "strings", KEEP_ALL, options=ALL_KEPT),
    Case("A tiny table", "small", KEEP_ALL, options=ALL_KEPT),
    Case("float32", "float32"),
    Case("Zstandard", "zstd"),
    Case("3 features", "narrow"),
    Case("1,000 features", "thousand"),
    Case("5% gaps", "nulls", options={"nulls": True, "partial": True}),
    Case("where", "mixed", {"input": {"where": WHERE}}, options={"where": WHERE}),
    Case(
        "Derived features",
        "mixed",
        {"features": ["x*", *({f"f{n}": text} for n, text in enumerate(EXPRESSIONS))]},
        options={"expressions": EXPRESSIONS},
    ),
    Case("reasons", "mixed", {"output": {"extra": ["reasons"]}}, options={"reasons": True}),
    Case("top", "mixed", {"outliers": {"top": 1000}}, options={"top": 1000}),
    Case("fdr", "mixed", {"outliers": {"fdr": 0.05}}, options={"fdr": 0.05}),
    Case("100 classes", "many_classes", CLASSES, "likelihood"),
    Case("Classes of 200 features", "wide_classes", CLASSES, "likelihood"),
    Case("50,000 groups", "many_groups", GROUPS, "groups"),
    Case("2 GB of CSV", "csv", options={"csv": True}),
]

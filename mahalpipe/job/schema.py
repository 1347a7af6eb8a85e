"""Every job key, with its type, default and meaning. The JSON Schema is generated from this."""

import codecs
import re
from functools import cache
from typing import Annotated, Any, Literal
lazy from zoneinfo import available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    model_validator,
)

MAX_FEATURES = 5_000
DEFAULT_RETRIES = 2
WHITESPACE = "whitespace"
_DURATIONS = {
    "ms": 0.001,
    "s sec second seconds": 1,
    "m min minute minutes": 60,
    "h hour hours": 3600,
    "d day days": 86_400,
    "w week weeks": 604_800,
}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _size_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *([kmgt]i?)b?", text.strip().lower())
    if not match:
        raise ValueError("expected a size with its unit, such as 512MB or 2GiB")
    return int(float(match[1]) * _UNITS[match[2]])


def _size(text: str) -> str:
    _size_bytes(text)
    return text


def seconds_in(duration: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) *([a-z]+)", duration.strip())
    units = (size for names, size in _DURATIONS.items() if match and match[2] in names.split())
    if not (match and (size := next(units, None)) and float(match[1])):
        raise ValueError("expected a duration such as 30s, 10min, 26h or 2d")
    return float(match[1]) * size


def _duration(text: str) -> str:
    seconds_in(text)
    return text


def _rows_or_duration(value: Any) -> Any:
    if isinstance(value, str) and value.isdigit():
        value = int(value)
    if isinstance(value, str):
        return _duration(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError("expected a number of rows, or a duration such as 10min")
    return value


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError("expected an encoding such as utf-8, utf-16, cp1252 or gbk") from None


def _separator(text: str) -> str:
    text = {"\\t": "\t", "tab": "\t"}.get(text, text)
    if text != WHITESPACE and (len(text.encode()) != 1 or text in '"\r\n'):
        raise ValueError("expected one character, such as ';', or `whitespace`")
    return text


def _scheduler(text: str) -> str:
    if text not in ("threads", "processes") and not re.fullmatch(r"(tcp|tls)://[^@/]+", text):
        raise ValueError("expected threads, processes, or an address such as tcp://host:8786")
    return text


def _timezone(name: str) -> str:
    if name not in available_timezones():
        raise ValueError("expected a time zone such as UTC or Asia/Shanghai")
    return name


def _components(value: float) -> float:
    if value >= 1 and value != int(value):
        raise ValueError("expected a whole number of components, or a share below 1")
    return value


def _options(options: dict[str, Any]) -> dict[str, Any]:
    """YAML reads `{secret:xyz}` as one key, which the client's error would then quote."""
    for key, value in options.items():
        if value is None and not str(key).isidentifier():
            raise ValueError("expected `name: value` entries, with a space after each colon")
        if isinstance(value, dict):
            _options(value)
    return options


def _shorthand(key: str, *short: Any, long: Any) -> BeforeValidator:
    """Lets a section be written as just the value of its main key."""

    def expand(value: Any) -> Any:
        return value if isinstance(value, dict | BaseModel | None) else {key: value}

    for form in short:
        long = long | form
    return BeforeValidator(expand, json_schema_input_type=long)


def _one_or_many(item: Any) -> BeforeValidator:
    return BeforeValidator(_as_list, json_schema_input_type=list[item] | item)


Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Text], _one_or_many(str)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(gt=0, lt=1)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Count = Annotated[Whole, Field(ge=1)]
Duration = Annotated[str, AfterValidator(_duration)]
Codes = Annotated[list[str], _one_or_many(str | float)]
StorageOptions = Annotated[dict[str, Any], AfterValidator(_options)]
FeatureEntry = Text | Annotated[dict[Text, Text], Field(min_length=1, max_length=1)]
Extra = Literal[
    "mahalanobis_sq",
    "log10_p_value",
    "euclidean",
    "components",
    "class_distances",
    "class_probabilities",
    "reasons",
    "cluster",
]


class Section(BaseModel):
    """A part of a job: frozen, and strict about its keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=False,  # reading source files would slow every start
        hide_input_in_errors=True,
        defer_build=True,
    )


def _key(meaning: str, default: Any = None, **options: Any) -> Any:
    return Field(default, description=meaning, **options)


def _section(meaning: str, kind: type[Section]) -> Any:
    return Field(default_factory=cache(lambda: kind.model_construct()), description=meaning)


def _storage_options() -> Any:
    meaning = "Options for the object store. ${NAME} reads the environment"
    return _key(meaning, repr=False, exclude=True)


class Window(Section):
    """The latest partitions of a source."""

    partition: Text = _key("The partition key that orders the data", ...)
    last: Count = _key("How many of its values to take", ...)
    skip: Whole = _key("How many of the newest values to leave out first", 0)


class Csv(Section):
    """How to read text tables."""

    separator: Annotated[str, AfterValidator(_separator)] | None = _key("Default: from the header")
    header: bool | None = _key("Without one, the columns are column_1, column_2, ...")
    skip_rows: Annotated[Whole, Field(le=500)] = _key("Rows under the header, such as units", 0)
    sheet: Text | None = _key("For a workbook with several")
    decimal: Literal[".", ","] | None = _key("Default: from the first rows")
    encoding: Annotated[str, AfterValidator(_encoding)] = _key("Text encoding", "utf-8")
    date_format: Text | None = _key("How dates in text are spelled, such as %m/%d/%Y")


class Pivot(Section):
    """How to turn rows of time, tag and value into one column per tag."""

    names: Text = _key("The column of tags", ...)
    values: Text = _key("The column of readings", ...)
    index: Annotated[Names, Field(min_length=1)] = _key("The columns that identify a row", ...)
    every: Duration | None = _key("Average the readings in steps of this much time")


class Source(Section):
    """Rows to score or to fit on."""

    path: Annotated[Names, Field(min_length=1)] | None = _key(
        "Files, folders, globs, tables or URLs"
    )
    version: Whole | None = _key("A Delta version or an Iceberg snapshot id. Default: the newest")
    where: Text | None = _key("SQL condition that rows must meet")
    null_values: Codes | dict[str, Codes] | None = _key("Codes that mean a missing value")
    window: Window | None = _key("Only the latest partitions")
    csv: Csv | None = _key("How to read CSV, where the file leaves it open")
    pivot: Pivot | None = _key("For long rows of time, tag and value")
    on_bad_file: Literal["error", "skip"] | None = _key(
        "For a file that cannot be read. Default: error"
    )
    storage_options: StorageOptions | None = _storage_options()

    @property
    def date_format(self) -> str | None:
        return self.csv.date_format if self.csv else None


class PcaSettings(Section):
    """Principal components."""

    components: Annotated[Positive, AfterValidator(_components)] = _key(
        "A number of components, or the share of variance to keep", ...
    )
    standardize: bool = _key("Scale the features to unit variance first", False)


class ModelSettings(Section):
    """How the model is made."""

    # Each name is in `mahalpipe.fitting.estimators.ESTIMATORS`.
    estimator: Literal[
        "auto", "sample", "mcd", "mixture", "ledoit_wolf", "oas", "diagonal", "identity"
    ] = _key("How the covariance is estimated", "auto")
    clusters: Annotated[Count, Field(le=1024)] | None = _key(
        "For `mixture`: at most this many. Default: from the number of rows"
    )
    weights: Text | None = _key("A column of frequency weights")
    pca: Annotated[PcaSettings | None, _shorthand("components", float, None, long=PcaSettings)] = (
        _key("Principal components, for the classifier and the `components` column")
    )
    path: Text | None = _key("Score with this saved model, and fit nothing")
    mean: list[Number] | None = _key("A stated mean, in the order of `features`")
    covariance: list[list[Number]] | None = _key("The stated covariance")
    precision: list[list[Number]] | None = _key("The inverse of the stated covariance")
    seed: Whole = _key("Seeds every sample and the holdout", 0)


class Time(Section):
    """The order of the rows, and what is made of it."""

    column: Text = _key("A timestamp, date or number", ...)
    series: Names = _key("Columns that tell separate series apart. Groups always are", [])
    smoothing: Annotated[Number, Field(ge=0.001, le=1)] = _key(
        "The weight of the newest row in the moving average; 1 is off", 0.15
    )
    wandering: Literal["auto"] | Names = _key("Features that are judged by their change", [])
    event_gap: Annotated[int | str, BeforeValidator(_rows_or_duration)] = _key(
        "Flagged rows this close are one event: rows, or a duration such as 10min", 30
    )


class Outliers(Section):
    """Which rows are flagged."""

    alpha: Share | None = _key("Flag p-values below this. The default rule, at 0.01")
    fdr: Share | None = _key("Flag at this false discovery rate")
    top: Annotated[Count, Field(le=5_000_000)] | None = _key("Flag this many rows")
    distance: Positive | None = _key("Flag distances (not squared) above this")
    p_values: Literal["auto", "chi2", "exact", "empirical"] = _key("The law of a distance", "auto")
    missing: Literal["skip", "partial", "error"] | None = _key(
        "What a missing feature does. Default: partial, or skip with `pca` or `svm`"
    )

    @property
    def rules(self) -> dict[str, float]:
        stated = {name: getattr(self, name) for name in RULES if getattr(self, name) is not None}
        return stated or {"alpha": 0.01}


RULES = ("alpha", "fdr", "top", "distance")


class Svm(Section):
    """The settings of a support vector machine."""

    kernel: Literal["linear", "rbf"] = _key("`rbf` trains on a sample of large inputs", "linear")
    c: Positive = _key("The cost of the hinge loss", 1.0)
    standardize: bool = _key("Scale the inputs to unit variance, after any PCA", True)
    gamma: Positive | None = _key("RBF width. Default: 1 over the inputs' total variance")
    landmarks: Annotated[Count, Field(le=4096)] | None = _key(
        "The most points that an RBF model keeps. Default: as many as its accuracy needs"
    )


def _priors(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(k).lower() if isinstance(k, bool) else k: prior for k, prior in value.items()}


class Classify(Section):
    """How rows get a class."""

    label: Text = _key("The column of known classes", ...)
    method: Literal["minimum_distance", "mahalanobis", "maximum_likelihood", "svm"] = _key(
        "The classifier", "maximum_likelihood"
    )
    priors: Annotated[
        Literal["equal", "proportional"] | dict[str, Positive] | None, BeforeValidator(_priors)
    ] = _key("Default: proportional, or equal for `minimum_distance`")
    reject: bool = _key("Give outliers a null class", False)
    holdout: Annotated[Number, Field(ge=0, lt=1)] = _key("Share kept back for evaluation", 0.0)
    svm: Svm | None = _key("Settings of `method: svm`")

    @model_validator(mode="after")
    def _state_defaults(self) -> Classify:
        """So that leaving a default out and writing it down are the same job."""
        if self.method == "svm":
            object.__setattr__(self, "svm", self.svm or Svm())
        usual = "equal" if self.method == "minimum_distance" else "proportional"
        object.__setattr__(self, "priors", self.priors or usual)
        return self


class Output(Section):
    """Where and what to write."""

    path: Text | None = _key("The output folder")
    keep: Literal["all"] | Names = _key("The input columns to carry over", "all")
    extra: Annotated[list[Extra], _one_or_many(Extra)] = _key("More columns to add", [])
    rows: Literal["all", "outliers"] = _key("`outliers` also keeps unscored rows", "all")
    prefix: str = _key("Put before each added column's name", "")
    rescore: Literal["all", "new"] | None = _key("`all` mirrors the input; `new` keeps history")
    report: bool = _key("Write report.html", True)
    storage_options: StorageOptions | None = _storage_options()

    @property
    def has_class_extras(self) -> bool:
        """Whether `extra` asks for a column with a value per class."""
        return bool({"class_distances", "class_probabilities"} & set(self.extra))


class EngineSettings(Section):
    """Where the work runs."""

    scheduler: Annotated[str, AfterValidator(_scheduler)] | None = _key(
        "threads, processes or tcp://host:8786. Default: the active Dask client, or threads"
    )
    workers: Annotated[Count, Field(le=1024)] | None = _key("Default: the cores available")
    memory: Annotated[str, AfterValidator(_size)] | None = _key(
        "A ceiling on the run's memory (per worker on a cluster), such as 1GB"
    )

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else _size_bytes(self.memory)


class Alerts(Section):
    """When a run raises an alert."""

    outlier_rate: Annotated[Number, Field(ge=0, lt=1)] | None = _key(
        "Alert when a partition, or a group in it, has a higher share of outliers"
    )
    event_rows: Count | None = _key("Alert on an event with at least this many flagged rows")
    sensors: bool = _key("Alert on a dead or frozen feature, or a silent group", True)
    silence: Duration | None = _key("Alert when no new input has come for this long")


class Schedule(Section):
    """When a served job runs."""

    cron: Text = _key("When `mahalpipe serve` runs the job", ...)
    timezone: Annotated[str, AfterValidator(_timezone)] = _key("The cron's time zone", "UTC")
    retries: Annotated[Whole, Field(le=100)] = _key(
        "Retries after a transient failure", DEFAULT_RETRIES
    )


_SOURCE = _shorthand("path", str, list[str], long=Source)


class Settings(Section):
    """The keys of a job, none of them required: enough to fit or score a table in memory."""

    name: Text = _key("Default: the job file's stem", "job")
    input: Annotated[Source, _SOURCE] = _section("The rows to score", Source)
    train: Annotated[Source | None, _SOURCE] = _key("The rows to fit on. Default: the input")
    features: Annotated[
        list[FeatureEntry], _one_or_many(FeatureEntry), Field(max_length=MAX_FEATURES)
    ] = _key("Column names, patterns, and {name: SQL expression}", [])
    exclude: Names = _key("Names and patterns that the patterns in `features` must not take", [])
    context: Annotated[list[FeatureEntry], _one_or_many(FeatureEntry), Field(max_length=20)] = _key(
        "Columns or {name: SQL}: features are judged against what these lead one to expect", []
    )
    time: Annotated[Time | None, _shorthand("column", str, None, long=Time)] = _key(
        "The order of the rows: gives a moving average and events"
    )
    group_by: Names = _key("One model per value of these columns or partition keys", [])
    model: ModelSettings = _section("How the model is made", ModelSettings)
    outliers: Outliers = _section("Which rows are flagged", Outliers)
    classify: Classify | None = _key("Give each row a class")
    output: Annotated[Output, _shorthand("path", str, long=Output)] = _section(
        "Where and what to write", Output
    )
    engine: EngineSettings = _section("Where the work runs", EngineSettings)
    alerts: Alerts | None = _key("When to exit with status 3")
    schedule: Schedule | None = _key("For `mahalpipe serve`")

    _origin: str = PrivateAttr("the job")

    @property
    def origin(self) -> str:
        """The job's file, for messages."""
        return self._origin

    @property
    def training(self) -> Source:
        """`train` with what it inherits from `input`."""
        if self.train is None:
            return self.input
        inherited = ("path", "null_values", "csv", "pivot", "on_bad_file", "storage_options")
        unset = [name for name in inherited if getattr(self.train, name) is None]
        if self.train.version is None and self.train.path in (None, self.input.path):
            unset.append("version")
        return self.train.model_copy(update={name: getattr(self.input, name) for name in unset})

    @property
    def needs_every_feature(self) -> bool:
        return bool(self.model.pca or (self.classify and self.classify.method == "svm"))

    @property
    def missing(self) -> str:
        """`outliers.missing`, or its default for this job."""
        return self.outliers.missing or ("skip" if self.needs_every_feature else "partial")

    @property
    def output_storage_options(self) -> dict[str, Any] | None:
        stated = self.output.storage_options
        return self.input.storage_options if stated is None else stated


class Job(Settings):
    """A mahalpipe job."""

    model_config = ConfigDict(json_schema_extra={"required": ["input", "output"]})

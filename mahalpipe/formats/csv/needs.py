"""What a job asks of a text table's columns."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from mahalpipe.formats.csv.values import value_of


@dataclass(frozen=True)
class Needs:
    """What a job asks of a CSV file's columns."""

    numbers: tuple[str, ...]  # features, their patterns, and the weight
    computed: tuple[str, ...] = ()  # used in derived features
    filtered: tuple[str, ...] = ()  # used in `where`
    keys: tuple[str, ...] = ()  # groups
    label: str | None = None
    others: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()  # names and patterns that the patterns in `numbers` pass over
    keep_all: bool = True
    null_values: tuple[list[str] | dict[str, list[str]], ...] = ()  # the job's and the model's
    exploring: bool = False  # a pattern passes over a column with values such as 007 or 12%

    @property
    def names(self) -> list[str]:
        label = [self.label] if self.label else []
        used = [*self.numbers, *self.computed, *self.filtered, *self.keys, *label]
        return [*used, *self.others, *self.excluded]

    def is_feature(self, name: str) -> bool:
        def matches(entries: tuple[str, ...]) -> bool:
            return name in entries or any(fnmatchcase(name, each) for each in entries)

        return name in self.numbers or (matches(self.numbers) and not matches(self.excluded))

    def codes(self, name: str) -> list[str]:
        """Those that are text. One that is a number is found once the cells are numbers."""
        lists = (
            each.get(name, []) if isinstance(each, dict) else each for each in self.null_values
        )
        return [code for codes in lists for code in codes if value_of(code) is None]

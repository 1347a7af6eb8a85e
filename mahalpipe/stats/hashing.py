"""The rows of a score file as hashes, by which a later run can show that it holds them too."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mahalpipe.stats.arrays import Floats, Mask
from mahalpipe.stats.sampling import Bits

# A hash's last two bits mark the row's verdict.
OUTLIER, FAR_OUTLIER, MARKS = np.array([1, 2, 3], np.uint64)
_FAR_P_VALUE = 1e-5


@dataclass(frozen=True, eq=False)
class RowHashes:
    """A marked hash of each row, in rising order."""

    values: Bits

    @classmethod
    def of(cls, parts: Sequence[Bits]) -> RowHashes:
        return cls(np.sort(np.concatenate([np.zeros(0, np.uint64), *parts])))

    def part(self, place: int, n_parts: int) -> Bits:
        """Those in one of so many equal ranges."""
        first, last = (
            np.uint64((2**64 * end // n_parts - 1) % 2**64) for end in (place, place + 1)
        )
        start = self.values.searchsorted(first | MARKS, "right") if place else 0
        return self.values[start : self.values.searchsorted(last | MARKS, "right")].copy()


def marked(hashes: Bits, is_outlier: Mask, p_value: Floats) -> Bits:
    is_far = is_outlier & (p_value < _FAR_P_VALUE)
    return (hashes & ~MARKS) + is_outlier + is_far

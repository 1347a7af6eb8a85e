"""Group and class columns as distinct values in text, and a code per row."""

import numpy as np
import pyarrow as pa

from mahalpipe.formats.arrow import numbers, spelled, to_arrow
from mahalpipe.model.strata import Stratum
from mahalpipe.sources.null_codes import without_codes
from mahalpipe.stats.arrays import Ints

Encoded = tuple[list[str | None], Ints]


def encode(array: pa.Array, null_codes: list[str]) -> Encoded:
    """Null, NaN and the codes for missing are all the one value None."""
    if array.null_count == len(array):
        return [None], np.zeros(len(array), np.intp)
    coded = _dictionary_coded(array.storage if isinstance(array, pa.ExtensionArray) else array)
    texts = spelled(without_codes(coded.dictionary, null_codes))
    indices = coded.indices
    if indices.null_count:
        indices = indices.cast(pa.int64())
        texts = [*texts, None]
    codes = numbers(indices, null=len(texts) - 1).astype(np.intp, copy=False)
    if texts.count(None) > 1 or pa.types.is_floating(array.type):
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        return list(places), np.array([places[text] for text in texts])[codes]
    return texts, codes


def combine(columns: list[Encoded]) -> tuple[list[Stratum], Ints]:
    (texts, codes), *others = columns
    strata: list[Stratum] = [(text,) for text in texts]
    for texts, inner in others:
        if len(strata) == 1 or len(texts) == 1:
            strata = [(*stratum, text) for stratum in strata for text in texts]
            codes = codes + inner
        else:
            pairs = to_arrow(codes * len(texts) + inner).dictionary_encode()
            found = (divmod(pair, len(texts)) for pair in pairs.dictionary.to_pylist())
            strata = [(*strata[outer], texts[place]) for outer, place in found]
            codes = numbers(pairs.indices).astype(np.intp)
    return strata, codes


def _dictionary_coded(array: pa.Array) -> pa.DictionaryArray:
    if pa.types.is_dictionary(array.type):
        return array
    if pa.types.is_signed_integer(array.type) and not array.null_count:
        # Class and group numbers are their own codes, which spares hashing them.
        values = numbers(array)
        if values.min() >= 0 and (top := int(values.max())) < min(len(values), 1024):
            return pa.DictionaryArray.from_arrays(array, to_arrow(np.arange(top + 1)), safe=False)
    return array.dictionary_encode()

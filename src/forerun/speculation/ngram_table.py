"""Counts of the tokens that follow n-grams, and llama.cpp's file of them.

The file has no header and no version. It is little-endian int32 records: four tokens, padded at the
end with -1; a number c above 0; then c pairs of a token and its count.
"""

import sys
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from forerun.errors import ArgumentError
from forerun.files import replacing

LONGEST = 4
_MAX_COUNT = 2**31 - 1

Table: TypeAlias = dict[tuple[int, ...], dict[int, int]]


def add_counts(table: Table, ngram: tuple[int, ...], counts: Mapping[int, int]) -> None:
    known = table.setdefault(ngram, {})
    for token, count in counts.items():
        known[token] = min(known.get(token, 0) + count, _MAX_COUNT)


def _in_file_order(numbers: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


def read_table(path: Path, vocab_size: int) -> Table:
    def unusable(why: str) -> ArgumentError:
        return ArgumentError(f"{path} is no n-gram table for this model: {why}. Make one with llama-lookup-create.")

    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read the n-gram table {path}: {error.strerror}.") from None
    if len(data) % 4:
        raise unusable("it ends in the middle of a number")
    numbers, start = _in_file_order(array("i", data)), 0
    table: Table = {}
    while start < len(numbers):
        pairs_start = start + LONGEST + 1
        if pairs_start > len(numbers) or (end := pairs_start + 2 * numbers[pairs_start - 1]) > len(numbers):
            raise unusable(f"the record at byte {4 * start:,} is cut off")
        ngram = tuple(numbers[start : start + LONGEST])
        ngram = ngram[: LONGEST - ngram.count(-1)]
        tokens, counts = numbers[pairs_start:end:2], numbers[pairs_start + 1 : end : 2]
        if end <= pairs_start or not ngram or min(*ngram, *tokens) < 0 or min(counts) < 1:
            raise unusable(f"the record at byte {4 * start:,} is damaged")
        if (highest := max(*ngram, *tokens)) >= vocab_size:
            raise unusable(f"it has the token {highest:,}, and the model's ids end at {vocab_size - 1:,}")
        table[ngram], start = dict(zip(tokens, counts, strict=True)), end
    return table


def write_table(path: Path, table: Table) -> None:
    numbers = array("i")
    for ngram, counts in table.items():
        numbers.extend([*ngram, *[-1] * (LONGEST - len(ngram)), len(counts)])
        numbers.extend(number for pair in counts.items() for number in pair)
    try:
        with replacing(path) as partial:
            partial.write_bytes(_in_file_order(numbers))
    except OSError as error:
        raise ArgumentError(f"Cannot write the n-gram table {path}: {error.strerror}.") from None

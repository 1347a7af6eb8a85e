"""Parsing an expression, and refusing the spellings that do not mean what they seem to."""

import logging
from functools import lru_cache
from typing import Any, ClassVar

import sqlglot
from sqlglot import exp
from sqlglot.dialects.postgres import Postgres
from sqlglot.parsers.postgres import PostgresParser
from sqlglot.tokens import TokenType

MAX_CHARACTERS = 100_000
COMPARISONS = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ, exp.NullSafeNEQ)

_BEYOND_THE_ROW = (exp.Query, exp.Window, exp.Star, exp.Table, exp.Filter, exp.Placeholder)
_CLOCKS = (
    exp.CurrentDate,
    exp.CurrentTime,
    exp.CurrentTimestamp,
    exp.Localtime,
    exp.Localtimestamp,
)
_UNSTEADY = {"now", "today", "random", "rand", "uuid"}
_OWN_SYNTAX = ("CAST", "TRY_CAST", "EXTRACT", "POSITION", "SUBSTRING", "TRIM", "NORMALIZE")
_STATEMENTS = {*Postgres.Tokenizer.COMMANDS, *PostgresParser.STATEMENT_PARSERS, TokenType.LOCK} - {
    TokenType.END
}

NOT_ROW_WISE = (
    "must depend on its own row alone. Aggregates, windows, subqueries, clocks and random numbers "
    "would differ from batch to batch. Write the value in instead"
)

logging.getLogger("sqlglot").addHandler(logging.NullHandler())


class RefusalError(Exception):
    """What is wrong with an expression, as a phrase that follows its text."""


class Verbatim(Postgres):
    """SQL whose function calls stay as they were written, since it is Polars that knows them."""

    class Tokenizer(Postgres.Tokenizer):
        """Adds the quotes and operators that Polars takes, and frees `load` and the like as
        names."""

        IDENTIFIERS: ClassVar = ['"', "`"]
        KEYWORDS: ClassVar = {
            word: token
            for word, token in Postgres.Tokenizer.KEYWORDS.items()
            if token not in _STATEMENTS or not word.isalpha()
        } | {"//": TokenType.DIV, "XOR": TokenType.XOR}

    class Parser(PostgresParser):
        """Knows only the functions that have a syntax of their own."""

        DISJUNCTION: ClassVar = PostgresParser.DISJUNCTION | {TokenType.XOR: exp.Xor}
        FUNCTIONS: ClassVar[dict[str, Any]] = {}
        FUNCTION_PARSERS: ClassVar = {
            name: PostgresParser.FUNCTION_PARSERS[name] for name in _OWN_SYNTAX
        }


@lru_cache(maxsize=256)
def parse(text: str) -> exp.Expr:
    """The result is shared: read only."""
    if len(text) > MAX_CHARACTERS:
        raise RefusalError(f"is over {MAX_CHARACTERS:,} characters long. Shorten it")
    try:
        trees = [tree for tree in sqlglot.parse(text, Verbatim) if tree is not None]
    except sqlglot.errors.ParseError as error:
        if isinstance(error.__context__, RecursionError):
            raise error.__context__ from None
        near = "".join(error.errors[0].get(part) or "" for part in ("highlight", "end_context"))
        raise RefusalError(
            f"is not a SQL expression: it cannot be read from {near[:40]!r} on. Put text and "
            "dates in single quotes, and unusual column names in double quotes"
        ) from None
    except sqlglot.errors.SqlglotError:
        raise RefusalError("is not a SQL expression: a quote or a comment is not closed") from None
    if len(trees) != 1 or isinstance(trees[0], exp.Alias | exp.Command):
        raise RefusalError(
            "is not a SQL expression. Put a column name that has spaces in double quotes, and "
            "text in single quotes"
        )
    for node in trees[0].walk():
        _check(node)
    return trees[0]


def column_name(column: exp.Column) -> str:
    """`sensors.temp` is one name: a struct's field, or a column with a dot in its name."""
    return ".".join(part.name for part in column.parts)


def column_names(tree: exp.Expr) -> list[str]:
    return list(dict.fromkeys(map(column_name, tree.find_all(exp.Column, bfs=False))))


def function_name(node: exp.Expr) -> str:
    return node.name.lower() if isinstance(node, exp.Anonymous) else node.key


def conjuncts(tree: exp.Expr) -> list[exp.Expr]:
    """The parts that AND joins at the top."""
    tree = tree.unnest()
    if not isinstance(tree, exp.And):
        return [tree]
    return [part for operand in tree.flatten() for part in conjuncts(operand)]


def _check(node: exp.Expr) -> None:
    if isinstance(node, _BEYOND_THE_ROW + _CLOCKS) or function_name(node) in _UNSTEADY:
        raise RefusalError(NOT_ROW_WISE)
    if isinstance(node, COMPARISONS):
        if any(isinstance(side, COMPARISONS) for side in (node.left, node.right)):
            raise RefusalError(
                "chains two comparisons, which in SQL compares true or false with a value. Write "
                "each one out, as in `-1 < x AND x < 1`"
            )
        beside_null = any(isinstance(side, exp.Null) for side in (node.left, node.right))
        if beside_null and not isinstance(node, exp.NullSafeEQ | exp.NullSafeNEQ):
            raise RefusalError(
                "compares with NULL, which is never true. Write `IS NULL` or `IS NOT NULL`"
            )
    if isinstance(node, exp.Bracket) and node.sql(Verbatim).endswith("[0]"):
        raise RefusalError(
            'has element 0, but SQL counts from 1. Write `e[1]`, or the feature\'s name as "e[0]"'
        )
    if date := _unquoted_date(node):
        raise RefusalError(
            f"has {date}, which SQL reads as arithmetic. Write a date in single quotes with the "
            "year first, as in '2026-01-31'"
        )


def _unquoted_date(node: exp.Expr) -> str | None:
    if not isinstance(node, exp.Sub | exp.Div) or type(node.left) is not type(node):
        return None
    parts = [node.left.args["this"], node.left.args["expression"], node.right]
    if not all(isinstance(part, exp.Literal) and part.is_int for part in parts):
        return None
    for year, *others in (parts, parts[::-1]):
        if 1900 <= int(year.name) < 2200 and all(1 <= int(each.name) <= 31 for each in others):
            return ("-" if isinstance(node, exp.Sub) else "/").join(part.name for part in parts)
    return None

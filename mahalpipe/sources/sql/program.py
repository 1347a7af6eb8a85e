"""Type-checking a parsed expression, and turning it into steps that Polars evaluates."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl
from sqlglot import exp

from mahalpipe.sources.sql import text
from mahalpipe.sources.sql.syntax import (
    COMPARISONS,
    NOT_ROW_WISE,
    RefusalError,
    column_name,
    function_name,
)
from mahalpipe.sources.sql.terms import (
    INTEGER_BITS,
    NUMBER,
    TEXT,
    TIME,
    TRUTH,
    Kind,
    Term,
    as_other,
    days,
    in_utc,
    is_month,
    literal_term,
    quoted_as,
    quoted_time,
)

Step = Callable[[pl.DataFrame], pl.Series]

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
    exp.NullSafeEQ: pl.Expr.eq_missing,
    exp.NullSafeNEQ: pl.Expr.ne_missing,
    exp.Add: operator.add,
    exp.Sub: operator.sub,
    exp.Mul: operator.mul,
    exp.Div: operator.truediv,
    exp.Mod: lambda a, b: a.sign() * (a.abs() % b.abs()),  # the sign is the dividend's
    exp.IntDiv: lambda a, b: a.sign() * b.sign() * (a.abs() // b.abs()),
}
_ORDERINGS = (exp.LT, exp.LTE, exp.GT, exp.GTE)
_OF_NUMBERS = {
    *("abs", "sign", "ceil", "ceiling", "floor", "round", "trunc", "div", "mod"),
    *("sqrt", "cbrt", "pow", "power", "exp", "ln", "log10", "log1p", "log2", "degrees", "radians"),
    *(f"{name}{unit}" for name in ("sin", "cos", "tan", "cot") for unit in ("", "d")),
    *(f"{name}{unit}" for name in ("asin", "acos", "atan", "atan2") for unit in ("", "d")),
}
_OF_TIMES = {
    *("extract", "date_part", "date_trunc", "strftime"),
    *("year", "quarter", "month", "week", "day", "hour", "minute", "second"),
}
_OF_LIKE_VALUES = {"coalesce", "ifnull", "nullif", "greatest", "least"}
_EXACT_DECIMALS = 12


class Program:
    """The steps that evaluate one expression. Each adds a column that later ones may use."""

    def __init__(
        self, columns: Mapping[str, Term], whole: exp.Expr, date_format: str | None
    ) -> None:
        """`whole` is the full expression, which may show a column of text to hold numbers."""
        self._columns = columns
        self._date_format = date_format
        self._numeric = _beside_numbers(whole)
        self._steps: dict[str, Step] = {}
        self._schema = {name: term.dtype for name, term in columns.items()}

    def run(self, frame: pl.DataFrame, result: Term) -> pl.Series:
        for name, step in self._steps.items():
            frame = frame.with_columns(step(frame).alias(name))
        return _column(result.value, frame)

    def _step(self, purpose: str, step: Step, dtype: pl.DataType) -> Term:
        name = f"\0{purpose}"
        self._steps.setdefault(name, step)
        self._schema[name] = dtype
        return Term(pl.col(name), dtype)

    def _kept(self, term: Term) -> Term:
        """The term as a column, so that using it twice does not compute it twice."""
        if term.column is not None or term.value.meta.is_literal():
            return term
        kept = self._step(str(len(self._steps)), partial(_column, term.value), term.dtype)
        return replace(term, value=kept.value)

    def term(self, node: exp.Expr) -> Term:
        node = node.unnest()
        match node:
            case exp.Column():
                return self._columns[column_name(node)]
            case exp.Literal():
                return literal_term(node)
            case exp.Boolean():
                return Term(pl.lit(node.this), pl.Boolean())
            case exp.Null():
                return Term(pl.lit(None), pl.Null())
            case exp.And() | exp.Or():
                parts = [self.read_as(TRUTH, self.term(each)).value for each in node.flatten()]
                combine = pl.all_horizontal if isinstance(node, exp.And) else pl.any_horizontal
                return Term(combine(parts), pl.Boolean())
            case exp.Xor():
                left, right = (
                    self.read_as(TRUTH, self.term(each)) for each in (node.left, node.right)
                )
                return Term(left.value ^ right.value, pl.Boolean())
            case exp.EQ() if isinstance(node.right, exp.Any):
                return Term(
                    self.term(node.right.this).value.list.contains(self.term(node.left).value),
                    pl.Boolean(),
                )
            case exp.Add() | exp.Sub() if isinstance(node.right, exp.Interval):
                start = self.term(node.left)
                start = self.read_as(TIME, start) if start.kind == TEXT else start
                return replace(self._delegated(node, {id(node.left): start}), offset=start.offset)
            case exp.Not():
                return Term(self.read_as(TRUTH, self.term(node.this)).value.not_(), pl.Boolean())
            case exp.Between():
                value = self._kept(self.term(node.this))
                low = self._compare(exp.GTE, value, self.term(node.args["low"]))
                high = self._compare(exp.LTE, value, self.term(node.args["high"]))
                return Term(low & high, pl.Boolean())
            case exp.In() if node.expressions:
                return self._one_of(
                    self._kept(self.term(node.this)), list(map(self.term, node.expressions))
                )
            case exp.Is() if isinstance(node.expression, exp.Null):
                found = self.term(node.this).value.is_null()
                return Term(found.not_() if node.args.get("negate") else found, pl.Boolean())
            case exp.Neg():
                number = self.read_as(NUMBER, self.term(node.this))
                number = self._widened(number) if number.dtype.is_integer() else number
                return replace(number, value=0 - number.value, column=None)
            case exp.Case() | exp.If():
                return self._choice(node)
            case exp.Cast():
                return self._cast(node)
            case exp.Binary() if isinstance(node, COMPARISONS):
                sides = (self.term(node.left), self.term(node.right))
                return Term(self._compare(type(node), *sides), pl.Boolean())
            case exp.Binary() if type(node) in _OPERATORS:
                return self._arithmetic(node)
        return self._call(node)

    def read_as(self, kind: Kind, term: Term, instants: bool = False) -> Term:
        """The term as that kind of value. Only stored or quoted text changes its kind."""
        dtype = {NUMBER: pl.Float64(), TRUTH: pl.Boolean(), TIME: pl.Datetime("us")}.get(kind)
        if term.kind == kind:
            return term
        if term.kind == "null":
            return Term(term.value.cast(dtype or pl.String()), dtype or pl.String())
        if term.kind == TRUTH and kind == NUMBER:
            return Term(term.value.cast(pl.Int64), pl.Int64(), decimals=0, bits=1)
        if term.literal is not None and dtype:
            return quoted_as(kind, term.literal)
        if term.kind == TEXT and kind == TIME:
            return self._times(term, instants)
        if term.kind == TEXT and term.column is not None and dtype:
            read = text.as_numbers if kind == NUMBER else text.as_truths
            return self._step(
                f"{kind} {term.column}", lambda frame: read(_texts(term, frame)), dtype
            )
        advice = "Quote the one or CAST the other"
        if {term.kind, kind} == {NUMBER, TIME}:
            advice = "Write a date in single quotes, as in '2026-01-31 08:00'"
        raise RefusalError(f"compares {term.kind} with {kind}, or uses one as the other. {advice}")

    def _times(self, term: Term, instants: bool, lenient: bool = False) -> Term:
        def read(frame: pl.DataFrame) -> pl.Series:
            return text.as_times(_texts(term, frame), self._date_format, instants, lenient)

        purpose = f"times {instants} {lenient} {term.column or len(self._steps)}"
        times = self._step(purpose, read, pl.Datetime("us"))
        return in_utc(times.value) if instants else times

    def _alike(self, terms: Sequence[Term]) -> list[Term]:
        """The terms as one kind of value."""
        kinds = {term.kind for term in terms}
        if "another type" in kinds:  # such as a time of day, which Polars can compare with text
            return [as_other(term, terms) for term in terms]
        kind = next((each for each in (TIME, NUMBER, TRUTH) if each in kinds), TEXT)
        instants = any(term.is_instant for term in terms)
        alike = [self.read_as(kind, term, instants) for term in terms]
        if kind == TIME and all(term.is_instant for term in alike):
            return [
                Term(term.value.dt.convert_time_zone("UTC"), pl.Datetime("us", "UTC"))
                for term in alike
            ]
        if kind == TIME:  # a time with no zone is on the clock of the one beside it
            return [
                Term(term.on_its_clock().value.cast(pl.Datetime("us")), pl.Datetime("us"))
                for term in alike
            ]
        if (
            kind == NUMBER
            and len({t.dtype for t in alike if t.column and t.dtype.is_integer()}) > 1
        ):
            return list(map(self._widened, alike))
        return alike

    def _compare(self, comparison: type, left: Term, right: Term) -> pl.Expr:
        compare = _OPERATORS[comparison]
        if left.kind == right.kind == TEXT and (left.column or right.column):
            if {left.column, right.column} & self._numeric and left.column and right.column:
                return compare(*(self.read_as(NUMBER, side).value for side in (left, right)))
            return self._compare_texts(comparison, self._kept(left), self._kept(right))
        return compare(*(side.value for side in self._alike([left, right])))

    def _compare_texts(self, comparison: type, left: Term, right: Term) -> pl.Expr:
        """Dates compare as dates, however they are spelled."""
        compare = _OPERATORS[comparison]
        ordered = comparison in _ORDERINGS
        as_text = compare(left.value, right.value)
        quoted = left.literal if left.literal is not None else right.literal
        moment = None if quoted is None else quoted_time(quoted)
        if ordered and quoted and not moment and text.looks_like_a_date(quoted):
            quoted_as(TIME, quoted)
        if moment or (ordered and quoted is None):
            strict = bool(ordered and moment)
            instants = not moment or moment.tzinfo is not None
            sides = [
                self._times(side, instants, not strict)
                if side.literal is None
                else quoted_as(TIME, side.literal)
                for side in (left, right)
            ]
            values = [side.value for side in sides]
            if quoted and is_month(quoted):  # a month lies just before its first day
                values = [
                    v - pl.duration(microseconds=side.value.str.len_chars().lt(8).cast(pl.Int64))
                    for v, side in zip(values, (left, right), strict=True)
                ]
            known = values[0].is_not_null() & values[1].is_not_null()
            as_text = (
                pl.when(known).then(compare(*values)).otherwise(as_text if not strict else None)
            )
        if not ordered or moment:
            return as_text
        step = partial(_unambiguous, as_text, compare, left, right)
        return self._step(str(len(self._steps)), step, pl.Boolean()).value

    def _one_of(self, value: Term, items: list[Term]) -> Term:
        if {NUMBER, TEXT} <= {item.kind for item in items}:
            raise RefusalError("has a list of numbers and text. Quote all or none")
        quoted = [item.literal for item in items]
        if value.kind == TEXT and all(
            each is not None and not quoted_time(each) for each in quoted
        ):
            return Term(value.value.is_in(quoted), pl.Boolean())
        return Term(pl.any_horizontal(self._compare(exp.EQ, value, i) for i in items), pl.Boolean())

    def _widened(self, number: Term) -> Term:
        """In a type whose arithmetic neither wraps round nor loses digits."""
        dtype = pl.Int128() if number.dtype.is_integer() else pl.Float64()
        return replace(number, value=number.value.cast(dtype), dtype=dtype)

    def _arithmetic(self, node: exp.Binary) -> Term:
        """Walks down a chain such as a + b + c in a loop, however long it is."""
        chain: list[exp.Expr] = []
        first: exp.Expr = node
        while type(first) in _OPERATORS and not isinstance(first, COMPARISONS):
            if chain and isinstance(first.expression, exp.Interval):
                break
            chain.append(first)
            first = first.this
        result = self.term(first)
        for place, link in enumerate(reversed(chain), 1):
            result = self._operate(type(link), result, self.term(link.expression))
            result = result if place % 50 else self._kept(result)
        result = self._kept(result)
        return (
            replace(result, value=result.value.fill_nan(None))
            if result.dtype.is_float()
            else result
        )

    def _operate(self, operation: type, left: Term, right: Term) -> Term:
        operate = _OPERATORS[operation]
        kinds = {left.kind, right.kind}
        if kinds & {TIME, "another type"}:
            return self._operate_on_times(operate, left, right)
        left, right = (self._widened(self.read_as(NUMBER, side)) for side in (left, right))
        if operation in (exp.Mod, exp.IntDiv):
            left, right = map(self._kept, (left, right))
        bits = left.bits + right.bits if operation is exp.Mul else max(left.bits, right.bits) + 1
        whole = left.dtype.is_integer() and right.dtype.is_integer()
        if whole and operation is not exp.Div and bits <= INTEGER_BITS:
            return Term(operate(left.value, right.value), pl.Int128(), decimals=0, bits=bits)
        value = operate(left.value.cast(pl.Float64), right.value.cast(pl.Float64))
        if operation is exp.Mod and left.decimals is not None and right.decimals is not None:
            unit = 10.0 ** max(left.decimals, right.decimals)
            value = operate(*((side.value * unit).round() for side in (left, right))) / unit
        if (
            operation in (exp.Add, exp.Sub, exp.Mul)
            and left.decimals is not None
            and right.decimals is not None
        ):
            decimals = (
                left.decimals + right.decimals
                if operation is exp.Mul
                else max(left.decimals, right.decimals)
            )
            if decimals <= _EXACT_DECIMALS:  # so that 0.1 + 0.2 is 0.3
                return Term(value.round(decimals), pl.Float64(), decimals=decimals)
        return Term(value, pl.Float64())

    def _operate_on_times(
        self, operate: Callable[[Any, Any], Any], left: Term, right: Term
    ) -> Term:
        if {left.kind, right.kind} <= {TIME, TEXT}:
            left, right = self._alike([left, right])
        elif pl.Date in (left.dtype, right.dtype) and NUMBER in (left.kind, right.kind):
            left, right = (days(side) if side.kind == NUMBER else side for side in (left, right))
        elif {left.kind, right.kind} == {TIME, NUMBER}:
            raise RefusalError("adds a number to a time. Give its unit, as in INTERVAL '2 hours'")
        left, right = (
            self.read_as(TIME, each) if each.kind == TEXT else each for each in (left, right)
        )
        return replace(self._typed(operate(left.value, right.value)), offset=left.offset)

    def _choice(self, node: exp.Expr) -> Term:
        branches = node.args["ifs"] if isinstance(node, exp.Case) else [node]
        subject = (
            self._kept(self.term(node.this)) if isinstance(node, exp.Case) and node.this else None
        )
        otherwise = node.args.get("default") or node.args.get("false") or exp.Null()
        *values, last = self._alike(
            [self.term(each) for each in (*(b.args["true"] for b in branches), otherwise)]
        )
        choice: Any = pl
        for branch, value in zip(branches, values, strict=True):
            test = self.term(branch.this)
            condition = (
                self._compare(exp.EQ, subject, test) if subject else self.read_as(TRUTH, test).value
            )
            choice = choice.when(condition).then(value.value)
        return self._typed(choice.otherwise(last.value))

    def _cast(self, node: exp.Cast) -> Term:
        value = self.term(node.this)
        target = node.to
        if target.is_type("date", "timestamp", "datetime", "timestamptz"):
            times = self.read_as(TIME, value, target.is_type("timestamptz"))
            if target.is_type("timestamptz") or (value.literal and times.is_instant):
                return times
            dtype = pl.Date() if target.is_type("date") else pl.Datetime("us")
            return Term(times.on_its_clock().value.cast(dtype), dtype)
        if target.is_type("time") and value.kind == TEXT:
            return as_other(value, [Term(value.value, pl.Time())])
        if target.is_type(*exp.DataType.INTEGER_TYPES) and value.dtype.is_float():
            return Term(
                value.value.round(0, "half_to_even").cast(pl.Int128, strict=False),
                pl.Int128(),
                decimals=0,
            )
        return self._delegated(node, {id(node.this): value})

    def _call(self, node: exp.Expr) -> Term:
        name = function_name(node)
        if name == "log":
            raise RefusalError(
                "uses LOG, whose base and order of arguments differ from one SQL to the next. "
                "Write LN(x), LOG10(x), LOG2(x), or LN(x) / LN(base)"
            )
        if isinstance(node, exp.Pow | exp.BitwiseXor):
            raise RefusalError("uses ^, which differs from one SQL to the next. Write POWER(x, y)")
        if name in _OF_NUMBERS and node.expressions:
            return self._of_numbers(name, node)
        operands = [
            each
            for each in node.iter_expressions()
            if (name in _OF_LIKE_VALUES and not each.is_number) or each.find(exp.Column)
        ]
        terms = list(map(self.term, operands))
        if name in _OF_LIKE_VALUES:
            numbers = [self.term(each) for each in node.iter_expressions() if each.is_number]
            terms = self._alike([*terms, *numbers])[: len(terms)]
        elif name in _OF_TIMES:
            terms = [self.read_as(TIME, term) if term.kind == TEXT else term for term in terms]
            terms = [
                t.on_its_clock() if t.offset is not None and not _is_epoch(node) else t
                for t in terms
            ]
        return self._delegated(node, dict(zip(map(id, operands), terms, strict=True)))

    def _of_numbers(self, name: str, node: exp.Expr) -> Term:
        """Functions that keep a whole or exact number so do it here. The rest work in floats."""
        first, *others = (self.read_as(NUMBER, self.term(each)) for each in node.expressions)
        if name in ("mod", "div") and len(others) == 1:
            return self._operate(exp.Mod if name == "mod" else exp.IntDiv, first, others[0])
        if name in ("abs", "sign", "floor", "ceil", "ceiling") and not others:
            first = self._widened(first) if first.dtype.is_integer() else first
            return replace(
                first,
                value=getattr(first.value, name[:4] if name == "ceiling" else name)(),
                column=None,
            )
        if (
            name == "round"
            and len(others) < 2
            and all(each.is_int for each in node.expressions[1:])
        ):
            digits = int(node.expressions[1].to_py()) if others else 0
            if first.dtype.is_integer() and digits >= 0:
                return first
            rounded = (first.value.cast(pl.Float64) * 10.0**digits).round(0, "half_away_from_zero")
            # Polars divides by multiplying, which can miss the nearest float.
            return Term(
                (rounded / 10.0**digits).round(max(digits, 0)),
                pl.Float64(),
                decimals=max(digits, 0),
            )
        terms = [first] if name == "trunc" else [first, *others]  # its digits must stay a literal
        floats = [Term(term.value.cast(pl.Float64), pl.Float64()) for term in terms]
        return self._delegated(node, dict(zip(map(id, node.expressions), floats, strict=False)))

    def _delegated(self, node: exp.Expr, operands: Mapping[int, Term]) -> Term:
        """Polars' own reading of one operation, whose operands have been checked here."""
        call = node.copy()
        narrow = not isinstance(node, exp.Cast) and function_name(node) not in _OF_LIKE_VALUES
        for original, copied in zip(
            node.iter_expressions(), list(call.iter_expressions()), strict=True
        ):
            if term := operands.get(id(original)):
                name = f"\0{len(self._steps)}"
                dtype = pl.Int64() if term.dtype == pl.Int128 and narrow else term.dtype
                self._step(name[1:], partial(_column, term.value.cast(dtype)), dtype)
                copied.replace(exp.column(name, quoted=True))
        value = pl.sql_expr(call.sql(comments=False))
        if value.meta.root_names() and not value.meta.is_row_separable(schema=self._schema):
            raise RefusalError(NOT_ROW_WISE)
        term = self._typed(value)
        if term.dtype.is_decimal():
            return Term(term.value.cast(pl.String).cast(pl.Float64), pl.Float64())
        return replace(term, value=term.value.fill_nan(None)) if term.dtype.is_float() else term

    def _typed(self, value: pl.Expr) -> Term:
        return Term(value, pl.DataFrame(schema=self._schema).clear(1).select(value).dtypes[0])


def _column(value: pl.Expr, frame: pl.DataFrame) -> pl.Series:
    """One value per row, even of a constant."""
    return frame.select(value.alias("value"), pl.first().alias("rows")).to_series()


def _texts(term: Term, frame: pl.DataFrame) -> pl.Series:
    return _column(term.value, frame).alias(term.column or "text")


def _is_epoch(node: exp.Expr) -> bool:
    """Seconds since 1970 count from an instant, not from a clock's time."""
    return any(each.name.lower() in ("epoch", "%s") for each in node.find_all(exp.Var, exp.Literal))


def _unambiguous(
    verdict: pl.Expr,
    compare: Callable[[Any, Any], Any],
    left: Term,
    right: Term,
    frame: pl.DataFrame,
) -> pl.Series:
    """An order of text, unless the text is numbers that would have another order."""
    verdicts = _column(verdict, frame)
    as_numbers = compare(*(side.value.cast(pl.Float64, strict=False) for side in (left, right)))
    if (differ := verdicts != _column(as_numbers, frame)).any():
        first, second = (_column(side.value, frame).filter(differ)[0] for side in (left, right))
        raise text.UnreadableError(
            f"{first!r} and {second!r} have one order as text and another as numbers. Leave the "
            "quotes off a number, or write CAST(column AS DOUBLE) or CAST(column AS TEXT)"
        )
    return verdicts


def _beside_numbers(tree: exp.Expr) -> set[str]:
    """The columns that the expression compares with a number."""
    pairs = ((node.left, node.right) for node in tree.walk() if isinstance(node, COMPARISONS))
    return {
        column_name(side)
        for pair in pairs
        for side, other in (pair, pair[::-1])
        if isinstance(side, exp.Column) and other.is_number
    }

"""The length of an axis as a product of factors, so that reshapes can be followed by division."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction

import sympy

Sizes = Mapping[str, int]

_UNKNOWN_SIZE = 16  # For estimates of cost only.


@dataclasses.dataclass(frozen=True)
class Length:
    """`count` times dynamic factors, each with its power. A quotient may be a fraction."""

    count: Fraction
    factors: frozenset[tuple[sympy.Expr, int]] = frozenset()

    @property
    def fixed(self) -> int | None:
        """The length, if it is an integer that does not depend on the inputs."""
        return self.count.numerator if not self.factors and self.count.denominator == 1 else None

    @property
    def is_integer(self) -> bool:
        return self.count.denominator == 1 and all(power > 0 for _, power in self.factors)

    @property
    def dynamic_part(self) -> "Length":
        return Length(Fraction(1), self.factors)

    @property
    def expression(self) -> sympy.Expr:
        return sympy.Mul(sympy.Rational(self.count), *(x**power for x, power in self.factors))

    def __mul__(self, other: "Length") -> "Length":
        return self._combine(other, self.count * other.count, int.__add__)

    def __truediv__(self, other: "Length") -> "Length":
        return self._combine(other, self.count / other.count, int.__sub__)

    def __add__(self, other: "Length") -> "Length":
        return length(self.expression + other.expression)

    def gcd(self, other: "Length") -> "Length":
        return self._combine(other, Fraction(math.gcd(int(self.count), int(other.count))), min)

    def lcm(self, other: "Length") -> "Length":
        return self * other / self.gcd(other)

    def estimate(self, sizes: Sizes) -> int:
        """The length when the inputs have these sizes."""
        values = (evaluate(factor, sizes) ** power for factor, power in self.factors)
        return int(self.count * math.prod(values)) if self.factors else int(self.count)

    def _combine(
        self, other: "Length", count: Fraction, how: Callable[[int, int], int]
    ) -> "Length":
        ours, theirs = dict(self.factors), dict(other.factors)
        powers = ((x, how(ours.get(x, 0), theirs.get(x, 0))) for x in ours | theirs)
        return Length(count, frozenset(item for item in powers if item[1]))


ONE = Length(Fraction(1))


@functools.lru_cache(maxsize=4096)
def length(value: int | sympy.Expr) -> Length:
    count, rest = sympy.factor_terms(sympy.sympify(value)).as_coeff_Mul(rational=True)
    factors: dict[sympy.Expr, int] = {}
    for factor in sympy.Mul.make_args(rest):
        base, power = factor.as_base_exp()
        if factor != 1:
            factors |= {base: int(power)} if power.is_Integer else {factor: 1}
    return Length(Fraction(count.p, count.q), frozenset(factors.items()))


def product(lengths: Iterable[Length]) -> Length:
    return math.prod(lengths, start=ONE)


def total(lengths: Iterable[Length]) -> Length:
    return functools.reduce(Length.__add__, lengths)


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> sympy.Expr:
    """Only for text that shape inference wrote: names in a model are replaced before it runs."""
    expression = sympy.sympify(text)
    return expression.xreplace({x: symbol(x.name) for x in expression.free_symbols})


def evaluate(expression: sympy.Expr, sizes: Sizes) -> int:
    names, function = _compiled(expression)
    return int(function(*(sizes.get(name, _UNKNOWN_SIZE) for name in names)))


@functools.lru_cache(maxsize=4096)
def _compiled(expression: sympy.Expr) -> tuple[list[str], Callable[..., float]]:
    symbols = list(expression.free_symbols)
    return [x.name for x in symbols], sympy.lambdify(symbols, expression, "math")

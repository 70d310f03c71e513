"""Minimises a sum of cost tables over discrete variables, by eliminating one variable at a time.

That is exact, and takes linear time on a graph as narrow as a neural network's.
"""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Table = NDArray[np.float64]

_LARGEST_TABLE = 1 << 16


class Problem:
    """Choice 0 of every variable must have a finite cost beside choice 0 of the others."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._tables: list[dict[tuple[int, ...], Table]] = []
        self._neighbours: list[set[int]] = []

    def variable(self, costs: Sequence[float]) -> int:
        self._sizes.append(len(costs))
        self._tables.append({})
        self._neighbours.append(set())
        self.add((len(self._sizes) - 1,), costs)
        return len(self._sizes) - 1

    def add(self, variables: Sequence[int], costs: ArrayLike) -> None:
        """Adds a table with an axis for each of these distinct variables."""
        table = np.asarray(costs, np.float64).transpose(np.argsort(variables))
        scope = tuple(x for x in sorted(variables) if self._sizes[x] > 1)
        if scope:
            table = table.squeeze() + self._tables[scope[0]].get(scope, 0)
            for x in scope:
                self._tables[x][scope] = table
                self._neighbours[x].update(scope)

    def solve(self) -> list[int]:
        """The best choice for each variable."""
        remaining = {x for x, size in enumerate(self._sizes) if size > 1}
        queue = sorted((self._width(x), x) for x in remaining)
        steps = []
        while remaining:
            width, x = heapq.heappop(queue)
            if x not in remaining or width != self._width(x):
                continue
            if width > _LARGEST_TABLE:  # Too entangled: give up the best choice for one variable.
                x = max(self._neighbours[x], key=lambda y: (len(self._neighbours[y]), y))
            others = sorted(self._neighbours[x] - {x})
            if width > _LARGEST_TABLE:
                self._take_first_choice(x)
            else:
                steps.append((x, others, self._eliminate(x, others)))
            remaining.remove(x)
            for y in others:
                self._neighbours[y].discard(x)
                heapq.heappush(queue, (self._width(y), y))
        choices = [0] * len(self._sizes)
        for x, others, best in reversed(steps):
            choices[x] = int(best[tuple(choices[y] for y in others)])
        return choices

    def _width(self, x: int) -> int:
        width = 1
        if len(self._neighbours[x]) >= _LARGEST_TABLE.bit_length():
            return _LARGEST_TABLE + 1
        for y in self._neighbours[x]:
            width *= self._sizes[y]
        return min(width, _LARGEST_TABLE + 1)

    def _eliminate(self, x: int, others: list[int]) -> NDArray[np.intp]:
        everything = sorted([x, *others])
        joint = np.zeros([self._sizes[y] for y in everything])
        for scope, table in self._remove(x).items():
            joint += table.reshape([self._sizes[y] if y in scope else 1 for y in everything])
        axis = everything.index(x)
        if others:
            self.add(others, joint.min(axis))
        return np.asarray(joint.argmin(axis))

    def _take_first_choice(self, x: int) -> None:
        for scope, table in self._remove(x).items():
            if len(scope) > 1:
                self.add([y for y in scope if y != x], table.take(0, scope.index(x)))

    def _remove(self, x: int) -> dict[tuple[int, ...], Table]:
        tables, self._tables[x] = self._tables[x], {}
        for scope in tables:
            for y in set(scope) - {x}:
                del self._tables[y][scope]
        return tables

import itertools

import numpy as np
import pytest

from mdtrt.shard._solver import Problem


def random_problem(random, sizes, pairs):
    problem, tables = Problem(), []
    for x, size in enumerate(sizes):
        tables.append(((x,), random.random(size)))
        problem.variable(tables[-1][1])
    for pair in pairs:
        table = random.random([sizes[x] for x in pair])
        table[1:][random.random(table[1:].shape) < 0.2] = np.inf
        tables.append((pair, table))
        problem.add(pair, table)
    return problem, lambda chosen: sum(t[tuple(chosen[x] for x in scope)] for scope, t in tables)


@pytest.mark.parametrize("seed", range(10))
def test_the_solution_is_the_best_of_all(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 4, 7)
    pairs = [tuple(random.choice(7, 2, replace=False)) for _ in range(12)]
    problem, cost = random_problem(random, sizes, pairs)
    least = min(map(cost, itertools.product(*map(range, sizes))))
    assert cost(problem.solve()) == pytest.approx(least)


def test_an_entangled_problem_gets_a_solution_no_worse_than_the_first_choices():
    pairs = list(itertools.combinations(range(30), 2))
    problem, cost = random_problem(np.random.default_rng(0), [3] * 30, pairs)
    assert cost(problem.solve()) <= cost([0] * 30) < np.inf

import math
import random

import optuna

from tconv.kernels.family import combinations
from tconv.tuning.search import search_batches

SIZES = (1, 2, 4, 8, 16, 32, 64)
CANDIDATES = [
    *(
        {"family": "tile", **row}
        for row in combinations(a=SIZES, b=SIZES, c=SIZES)
        if row["a"] * row["b"] <= 256
    ),
    *({"family": "rows", **row} for row in combinations(a=SIZES, d=(1, 2, 3))),
]


def time_of(index):
    row = CANDIDATES[index]
    if row["family"] == "rows":
        return math.inf if row["d"] == 3 else 9.0
    return 1 + sum(abs(math.log2(row[name] / best)) for name, best in (("a", 4), ("b", 32), ("c", 8)))


def search(candidates=CANDIDATES, **arguments):
    batches = []

    def measure(indexes):
        batches.append(indexes)
        return [time_of(index) for index in indexes]

    return search_batches(candidates, measure, **arguments), batches


def test_the_start_goes_first_and_nothing_is_measured_twice():
    times, batches = search(trials=42, start=[7, 3, 7], batch=4)
    order = [index for batch in batches for index in batch]
    assert [len(batch) for batch in batches] == [4] * 10 + [2]
    assert order[:2] == [7, 3]
    assert order == list(times)
    assert times == {index: time_of(index) for index in order}


def test_a_small_space_is_searched_in_full():
    assert sorted(search(CANDIDATES[:9], trials=100, batch=2)[0]) == list(range(9))
    assert list(search(CANDIDATES[:1], trials=100)[0]) == [0]


def test_a_seed_fixes_the_search():
    assert search(trials=20, seed=1) == search(trials=20, seed=1) != search(trials=20, seed=2)


def test_failures_do_not_stop_the_search():
    times = search_batches(CANDIDATES, lambda indexes: [math.nan] * len(indexes), trials=12)
    assert list(times.values()) == [math.inf] * 12


def test_it_finds_better_configs_than_chance():
    ours = sum(min(search(trials=40, seed=seed)[0].values()) for seed in range(8)) / 8
    draws = (random.Random(seed).sample(range(len(CANDIDATES)), 40) for seed in range(200))
    assert ours < sum(min(map(time_of, draw)) for draw in draws) / 200


def test_optunas_logging_is_left_as_it_was(capfd):
    before = optuna.logging.get_verbosity()
    search(trials=5)
    assert optuna.logging.get_verbosity() == before
    assert capfd.readouterr() == ("", "")

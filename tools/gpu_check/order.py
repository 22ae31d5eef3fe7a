"""A pytest plugin that runs one case of every test before a second case of any: `-p tools.gpu_check.order`.

A run that is cut short has then met every test, and not only those of the first files.
"""

import collections

import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    seen: collections.Counter[str] = collections.Counter()
    turns: dict[pytest.Item, int] = {}
    for item in items:
        test = item.nodeid.partition("[")[0]
        turns[item] = seen[test]
        seen[test] += 1
    items.sort(key=lambda item: turns[item])

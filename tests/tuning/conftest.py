import json

import pytest

from tests.runtime.support import LAYER, Times


@pytest.fixture
def times(simulator, inline_workers, monkeypatch):
    return Times(monkeypatch)


@pytest.fixture
def layers(tmp_path):
    (path := tmp_path / "layers.json").write_text(json.dumps(LAYER))
    return path

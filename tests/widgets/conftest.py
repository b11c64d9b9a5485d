import pytest

import hp_explore as hp
from tests.support.screens import Headless


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Opens explorers as `hp.explore` does, in an empty folder, and closes them afterwards."""
    monkeypatch.chdir(tmp_path)
    screens = []

    def open_one(*args, **kwargs):
        screens.append(Headless(hp.explore(*args, **kwargs)))
        return screens[-1]

    yield open_one
    for screen in screens:
        screen.explorer.close()

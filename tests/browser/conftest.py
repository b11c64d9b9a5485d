"""One JupyterLab for all the tests here. It ends with them, so others may start a browser."""

import pytest

from tests.support.lab import chromium, jupyter_lab


@pytest.fixture(scope="package")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="package")
def lab(browser, tmp_path_factory):
    with jupyter_lab(browser, tmp_path_factory.mktemp("lab")) as started:
        yield started

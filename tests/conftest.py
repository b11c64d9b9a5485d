"""What all tests share: one thread each, no GPU unless asked for, and the markers' meaning."""

import os
import shutil

import pytest

# Set before torch loads, and inherited by workers: the tensors are tiny and the ranks many.
os.environ["OMP_NUM_THREADS"] = "1"
# Inference verifies the per-rank program after each of its passes.
os.environ["HP_EXPLORE_VERIFY"] = "1"


def pytest_configure(config):
    # A run takes any GPU that it sees, and most tests hold it to what the CPU gives.
    chosen = config.getoption("markexpr")
    if "gpu" not in chosen or "not gpu" in chosen:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    config.addinivalue_line("filterwarnings", "error::hp_explore.errors.BugWarning")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, and -m gpu")
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    required = item.get_closest_marker("browser") and os.environ.get("HP_EXPLORE_REQUIRE_BROWSER")
    if required and report.skipped:
        report.outcome = "failed"
        report.longrepr = f"HP_EXPLORE_REQUIRE_BROWSER lets no browser test skip: {report.longrepr}"
    return report

import pytest
import torch

from hp_explore.capture.leaf_functions import set_leaf_function
from hp_explore.rules.registry import registered, set_rule


@pytest.fixture(autouse=True)
def _users_rules_are_forgotten():
    before = dict(registered())
    yield
    for key, _ in registered():
        set_rule(key, before.get(key))
        if callable(key) and key not in before:
            set_leaf_function(key, False)


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)

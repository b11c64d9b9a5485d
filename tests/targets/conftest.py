import pytest
import torch

import hp_explore as hp
from hp_explore.targets.distributed.pool import POOL
from tests.support.fake_cuda import FakeCuda
from tests.support.runs import MLP, megatron


@pytest.fixture(autouse=True)
def seeded():
    torch.default_generator.manual_seed(0)


@pytest.fixture
def mlp():
    """A two-layer block, split column then row on two ranks."""
    return megatron(MLP(), torch.randn(6, 8), hp.Mesh(tp=2))


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch, 3)


@pytest.fixture
def with_rule():
    """Registers a rule for as long as the test lasts, and gives its operator back."""
    operators = []

    def register(operator, signature):
        hp.register_rule(operator, signature)
        operators.append(operator)
        return operator

    yield register
    for operator in operators:
        hp.register_rule(operator, None)


@pytest.fixture
def registry():
    yield hp.target_registry
    hp.target_registry.reset()


@pytest.fixture(scope="session", autouse=True)
def workers_end_with_the_tests():
    yield
    POOL.close()

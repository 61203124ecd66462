import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from mfree.preconditioners.direct_plan import DirectPlan
from mfree.spectral.problem import Problem

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(2024)


@pytest.fixture
def searching(monkeypatch):
    """Small matrices would otherwise go to LAPACK, and leave the iterations untested."""
    monkeypatch.setattr(Problem, "_forming_cost", np.inf)


@pytest.fixture
def searching_at_length(monkeypatch):
    """LAPACK takes over only after hundreds of steps, as on the low end of a graded spectrum."""
    monkeypatch.setattr(Problem, "_forming_cost", 1e10)


@pytest.fixture
def unformed(monkeypatch):
    """Small systems would otherwise get a dense factor, and leave the other plans untested."""
    monkeypatch.setattr(DirectPlan, "_price_dense", lambda plan: np.inf)


@pytest.fixture(params=["defaults", "searching"])
def either_way(request):
    if request.param == "searching":
        request.getfixturevalue("searching")


def pytest_addoption(parser):
    parser.addoption("--times", type=int, default=1, help="run so many times the seeded problems")


@pytest.fixture
def times(request):
    return request.config.getoption("times")

import os
from pathlib import Path

# Threads only slow these small problems, and by a lot when tests run side by side.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Workers share one GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tests spend their time compiling, which this makes quicker.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

RECORDS = Path(os.environ.get("JAXSYSID_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def record():
    """Load a public record by name. They are not ours to ship, so these tests may skip."""

    def load(name):
        if not (RECORDS / f"{name}.npz").exists():
            pytest.skip(f"{name}.npz is absent: set JAXSYSID_DATA to the folder of public records")
        return dict(np.load(RECORDS / f"{name}.npz"))

    return load

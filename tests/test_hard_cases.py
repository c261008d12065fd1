"""A quick part of `benchmarks/stress.py`: each kind of awkward record, and the hardest few."""

import subprocess
import sys

import pytest

from .hard_cases import KINDS, case, verdict

NO_INPUTS = range(len(KINDS))


@pytest.mark.parametrize(
    "name, seeds",
    [
        ("fit_dmd", range(4 * len(KINDS))),
        ("fit_dmd", [2778, 3317]),  # Nearly collinear channels, which give a huge A.
        ("sweep_dmd", [46, 222]),  # Decays, whose Gram matrices hold much rounding.
        ("fit_subspace", NO_INPUTS),
        ("fit_subspace", [104, 192]),  # Growth that drowns the inputs.
        ("moments", [198, 773]),  # Too high an order, with a stray pole outside the circle.
        # A short record that needs a longer horizon, and a decay that sinks under the last digit.
        pytest.param("fit_subspace, automatic", [562, 1019], marks=pytest.mark.slow),
        pytest.param("refine", [475], marks=pytest.mark.slow),  # No noise, so no best likelihood.
    ],
)
def test_awkward_records_get_a_right_answer(name, seeds):
    verdicts = {seed: verdict(name, case(seed)) for seed in seeds}
    assert {seed: v for seed, v in verdicts.items() if v[0] != "right"} == {}


REFUSALS = """
import resource, numpy as np, pytest, jaxsysid as sid

model = sid.datasets.random_system(200, 1)
wide, long = np.ones((50, 5000)), np.ones((30_000, 1))
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for call in (
    lambda: sid.fit_subspace(wide, order=2, horizon=10),
    lambda: sid.fit_pcca(wide, order=2, horizon=10),
    lambda: sid.moments(wide, horizon=10),
    lambda: sid.fit_dmd(np.ones((60_000, 1)), delays=20_000),
    lambda: sid.sweep_dmd(np.ones((60_000, 1)), delays=20_000),
    lambda: sid.find_modes(long, max_order=500),
    lambda: sid.kalman_smoother(model, long),
    lambda: sid.forecast(model, long, 2**31),
    lambda: sid.simulate(model, steps=2**31),
):
    with pytest.raises(ValueError, match="limit"):
        call()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's cap on memory.")
def test_each_limit_refuses_within_two_gigabytes():
    subprocess.run([sys.executable, "-c", REFUSALS], check=True, timeout=120)

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import linalg, signal

from jaxsysid.core.calls import run
from jaxsysid.windows.draws import draw_gaps

POLE, SAMPLES = 0.9, 30_000
COV = linalg.toeplitz(POLE ** np.arange(24))


@pytest.mark.parametrize("share, trial_length", [(0.1, SAMPLES), (0.7, SAMPLES), (0.3, 10)])
def test_a_filled_autoregression_is_still_one_and_its_trials_stay_apart(rng, share, trial_length):
    shocks = rng.standard_normal((SAMPLES // trial_length, trial_length))
    shocks[:, 1:] *= np.sqrt(1 - POLE**2)
    truth = signal.lfilter([1], [1, -POLE], shocks).reshape(-1, 1)
    seen, trial = rng.random(truth.shape) > share, np.arange(SAMPLES) // trial_length

    z = run(draw_gaps, COV, np.linalg.cholesky(COV), truth * seen, seen, trial, jax.random.key(0))
    assert_equal(z[seen], truth[seen])
    z = z.reshape(-1, trial_length)
    assert_allclose(np.var(z[:, 1:] - POLE * z[:, :-1]), 1 - POLE**2, rtol=0.03)
    assert abs(np.sum(z[1:, 0] * z[:-1, -1])) < 3 * len(z) ** 0.5

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxsysid import Status
from jaxsysid.core import progress
from jaxsysid.training.loop import minimise
from jaxsysid.training.objective import Curved, Objective

START = np.array([-1.2, 1.0])


class Valley(Curved):
    """Rosenbrock's function, which is least at (a, a^2)."""

    a: np.ndarray

    def residuals(self, x):
        Valley.traces[0] += 1
        return jnp.stack([self.a[0] - x[0], 10 * (x[1] - x[0] ** 2)])

    def loss(self, x):
        return jnp.sum(self.residuals(x) ** 2) / 2

    def quadratic(self, x):
        jacobian = jax.jacfwd(self.residuals)(x)
        return self.loss(x), self.residuals(x) @ jacobian, jacobian.T @ jacobian


Valley.traces = [0]


class ScalarValley(Objective):
    a: np.ndarray

    def loss(self, x):
        return Valley(self.a).loss(x)


class Bowl(Objective):
    centre: np.ndarray

    def loss(self, x):
        return jnp.sum((x - self.centre) ** 2) / 2


class Cliff(Bowl):
    def loss(self, x):
        return super().loss(x) + 0 * jnp.sqrt(1 - x[0])


@pytest.mark.parametrize(
    ("kind", "optimizer"), [(Valley, None), (ScalarValley, None), (Valley, optax.lbfgs())]
)
def test_each_optimiser_finds_the_bottom_of_the_valley_and_stops(kind, optimizer):
    found = minimise(kind(np.array([1.5])), START, optimizer=optimizer, max_steps=500)
    assert_allclose(found.parameters, [1.5, 2.25], atol=2e-3)
    assert found.parameters.dtype == np.float64 and found.code == Status.OK
    assert len(found.losses) == found.steps + 1 < 100
    assert_allclose(found.losses[0], (2.7**2 + 4.4**2) / 2)
    assert np.all(np.diff(found.losses) <= 0)


def test_new_data_and_an_equal_optimiser_reuse_the_program_and_another_rate_does_not():
    def descend(a, rate):
        optimizer = optax.chain(optax.clip(1.0), optax.adam(optax.cosine_decay_schedule(rate, 9)))
        return minimise(Valley(np.array([a])), START, optimizer=optimizer, max_steps=5).parameters

    slow = descend(1.0, 1e-3)
    traces = Valley.traces[0]
    descend(2.0, 1e-3)
    assert Valley.traces[0] == traces
    assert_allclose(descend(1.0, 2e-3) - START, 2 * (slow - START), rtol=0.01)


@pytest.mark.parametrize(("kind", "rate"), [(Cliff, 0.1), (Bowl, 2.5)])
def test_nan_or_running_away_gives_the_best_iterate_and_says_so(kind, rate):
    objective = kind(np.array([3.0, 0.0]))
    found = minimise(objective, START, optimizer=optax.sgd(rate), max_steps=30)
    assert found.code == Status.DIVERGED
    assert_allclose(objective.loss(found.parameters), found.losses[-1], rtol=1e-6)
    assert found.losses[-1] <= found.losses[0]


def test_a_batch_member_with_nan_leaves_its_neighbours_alone():
    found = jax.vmap(lambda a: minimise(Valley(a), START, max_steps=60))(
        jnp.array([[1.0], [jnp.nan], [-0.5]])
    )
    assert_allclose(found.parameters, [[1, 1], START, [-0.5, 0.25]], atol=2e-3)
    assert list(found.code) == [Status.OK, Status.DIVERGED, Status.OK]


def test_the_gradient_through_fixed_steps_is_that_of_the_recurrence():
    def end(centre):
        return minimise(Bowl(centre), START, optimizer=optax.sgd(0.1), max_steps=7).parameters[0]

    assert_allclose(jax.grad(end)(jnp.ones(2)), [1 - 0.9**7, 0], rtol=1e-5)


def test_only_a_long_call_shows_a_progress_bar(capsys, monkeypatch):
    minimise(Valley(np.ones(1)), START, max_steps=50)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.0)
    minimise(Valley(np.ones(1)), START, max_steps=50, label="polishing")
    assert "polishing" in capsys.readouterr().err


def test_what_is_not_an_optimiser_is_refused():
    with pytest.raises(ValueError, match="already built"):
        minimise(Bowl(START), START, optimizer=optax.adam, max_steps=1)

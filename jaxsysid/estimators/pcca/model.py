"""`PCCA`: one Gaussian state that explains both the past and the future window."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...core import checks
from ...core.calls import is_traced, replace, run
from ...core.data import Data
from ...core.labels import Labels, sampling_interval
from ...core.model import Model, StateSpace, check_covariance, one_model, unlabelled
from ...inference.trials import Trial, data_for, each_trial, stack, unstack
from ...windows.moments import Moments
from ...windows.reading import own_horizon
from . import factors as kernels
from .factors import FUTURE, PAST, Draws, Factors, Gaussian, StateSequences
from .likelihood import Tally, read_windows, window_log_likelihood
from .realisation import state_space


class PCCA(Model):
    """Probabilistic canonical correlation analysis of a record's windows, as an immutable pytree.

        x ~ N(0, I)        future | x ~ N(F1 x, Psi1)        past | x ~ N(F2 x, Psi2)

    The rows are `future = [y(t); y(t+1); ...]` and `past = [y(t-1); y(t-2); ...]`, each `horizon`
    samples long and taken about `mean`, which is `(2 horizon, outputs)` in time order. The methods
    take and give windows in time order too.

    Example:
        >>> import numpy as np, jaxsysid as sid
        >>> F, Psi = [[1.0], [0.5]], np.eye(2)
        >>> model = sid.PCCA(F1=F, F2=F, Psi1=Psi, Psi2=Psi, horizon=2)
        >>> model.posterior(past=[0.5, 2.0]).mean.round(3)
        array([1.])
    """

    F1: Float[Array, "future n"]
    F2: Float[Array, "past n"]
    Psi1: Float[Array, "future future"]
    Psi2: Float[Array, "past past"]
    mean: Float[Array, "2*horizon outputs"]
    labels: Labels = eqx.field(static=True)

    def __init__(
        self,
        *,
        F1: Any,
        F2: Any,
        Psi1: Any,
        Psi2: Any,
        horizon: int,
        mean: Any = 0.0,
        dt: float = 1.0,
    ):
        given = dict(F1=F1, F2=F2, Psi1=Psi1, Psi2=Psi2)
        arrays = {name: checks.finite_array(name, x).copy() for name, x in given.items()}
        horizon, shape = checks.count("horizon", horizon), arrays["F1"].shape
        if len(shape) != 2 or 0 in shape or shape[0] % horizon:
            raise ValueError(
                f"F1 has shape {shape}, but horizon={horizon} needs ({horizon} * outputs, order)."
            )
        for name, array in arrays.items():
            wanted = shape if name.startswith("F") else (shape[0], shape[0])
            if array.shape != wanted:
                raise ValueError(
                    f"{name} has shape {array.shape}, but beside this F1 it must be {wanted}."
                )
            setattr(self, name, array)
        mean, wanted = checks.finite_array("mean", mean), (2 * horizon, shape[0] // horizon)
        if mean.shape not in ((), wanted[1:], wanted):
            raise ValueError(f"mean has shape {mean.shape}. Pass {wanted}, or one value an output.")
        self.mean = mean + np.zeros(wanted, mean.dtype)
        self.labels = Labels(sampling_interval(dt))
        check_noise(self)

    @staticmethod
    def of(factors: Factors) -> "PCCA":
        """The model with these `factors`."""
        (F2, F1), (Psi2, Psi1), mean = factors
        turn = _reversal(mean)
        fields = dict(F1=F1, F2=F2[turn], Psi1=Psi1, Psi2=Psi2[turn][:, turn], mean=mean)
        return replace(object.__new__(PCCA), **fields, labels=Labels())

    def factors(self) -> Factors:
        """The parameters as kernels read them."""
        turn = _reversal(self.mean)
        noise = jnp.stack([self.Psi2[turn][:, turn], self.Psi1])
        return Factors(jnp.stack([self.F2[turn], self.F1]), noise, self.mean)

    @property
    def order(self) -> int:
        """The number of states."""
        return self.F1.shape[-1]

    @property
    def horizon(self) -> int:
        """The length of the past and of the future window."""
        return self.mean.shape[-2] // 2

    @property
    def n_outputs(self) -> int:
        """The number of output channels."""
        return self.mean.shape[-1]

    @property
    def n_inputs(self) -> int:
        """Zero: the model describes outputs alone."""
        return 0

    @property  # type: ignore[misc]
    def y_offset(self) -> Float[Array, " outputs"]:
        """The mean of each output."""
        return self.mean.mean(-2)

    @property  # type: ignore[misc]
    def u_offset(self) -> Float[Array, " 0"]:
        """Empty, as there are no inputs."""
        return self.mean[..., 0, :0]

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"horizon": self.horizon}

    def posterior(self, past: Any = None, future: Any = None) -> Gaussian:
        """The `.mean`, `.cov` and `.std` of the state, given either window, both or neither.

        A window is `(horizon, outputs)` in time order, with NaN for a gap; leading axes make a
        batch. With `F` and `Psi` the rows that were seen, `cov = (I + F' Psi^-1 F)^-1` and
        `mean = cov F' Psi^-1 window`. Complete windows share one factorisation of `Psi`; once
        there is a gap, each has its own.
        """
        if past is None and future is None:
            past = np.full((self.horizon, self.n_outputs), np.nan)
        given = {PAST: ("past", past), FUTURE: ("future", future)}
        windows = {
            side: self._windows(*pair) for side, pair in given.items() if pair[1] is not None
        }
        if len({window.shape for window in windows.values()}) > 1:
            raise ValueError(
                f"past has shape {windows[PAST].shape} and future {windows[FUTURE].shape}. "
                "Pass one future for each past."
            )
        return run(_posterior, unlabelled(self), windows, side=self.mean.size // 2)

    def predict(self, past: Any) -> Gaussian:
        """The future window given the past: `N(F1 m, F1 P F1' + Psi1)` for the posterior `m`, `P`.

        `.mean` and `.std` are `(horizon, outputs)`, and `.cov` has the rows of `Psi1`. `past` is as
        for `posterior`.
        """
        past, half = self._windows("past", past), self.mean.size // 2
        checks.limit_elements(
            (*past.shape[:-2], half, half), "A covariance for each past", "Pass fewer at a time."
        )
        return run(_predict, unlabelled(self), past, side=half)

    def states(self, data: Any) -> Any:
        """The `.forward` and the `.backward` state at each sample, or a list of them for trials.

        Row `t` is the posterior mean given the `horizon` samples before `t`, or those from `t` on.
        Samples beyond the ends of a trial count as gaps.
        """
        data = data_for(one_model(self), data)
        return unstack(data, run(_states, unlabelled(self), stack(data), side=self.mean.size // 2))

    def log_likelihood(self, data: Any) -> Float[Array, ""]:
        """The log density of every window of `2 horizon` samples within a trial, summed.

        Gaps are marginalised exactly. Complete windows cost only their moments, and one that
        lacks `m` values costs `O((horizon outputs)^2 + m^3)`.
        """
        tally, _ = read_windows(windowed_data_for(self, data), 2 * self.horizon)
        return run(_log_likelihood, unlabelled(self), tally, side=self.mean.size)[()]

    def sample(self, key: Array, count: int = 1) -> Draws:
        """Draw `count` independent pairs of windows: `.past`, `.future`, and their `.state`."""
        count = checks.count("count", count)
        checks.limit_elements((count, self.mean.size), f"count={count:,}", "Draw fewer at a time.")
        return run(_sample, unlabelled(one_model(self)), checks.key(key), count=count)

    def to_state_space(self) -> StateSpace:
        """The `StateSpace` of the forward state, from the model's own parameters.

        `C` and `A` come from `F1 = [C; C A; ...]`, and the noise is the covariance of the errors
        of both equations under this model. Poles outside the unit circle are mirrored to the
        inside, unless the model's own variance grows along the window as they say.
        """
        if self.order > (most := (self.horizon - 1) * self.n_outputs):
            raise ValueError(
                f"horizon={self.horizon} shows the dynamics of at most {most} states, but the "
                f"model has {self.order}. Build it with a longer horizon."
            )
        model = run(_state_space, unlabelled(one_model(self)), side=self.mean.size)
        return replace(model, labels=self.labels)

    def _windows(self, name: str, value: Any) -> Any:
        one_model(self)
        windows, shape = checks.real_array(name, value), (self.horizon, self.n_outputs)
        if windows.ndim == 1 and self.n_outputs == 1:
            windows = windows[:, None]
        if windows.shape[-2:] != shape or windows.size == 0:
            raise ValueError(
                f"{name} has shape {windows.shape}, but a window of this model is {shape}: "
                f"(horizon, outputs), in time order. Pass {self.horizon} samples, with NaN for any "
                "that are missing."
            )
        if not is_traced(windows) and np.isinf(windows).any():
            raise ValueError(f"{name} holds infinite values. Replace them with NaN, for a gap.")
        return windows


def check_noise(model: PCCA) -> None:
    """Raise unless the concrete noise covariances are positive definite."""
    for name, Psi in (("Psi1", model.Psi1), ("Psi2", model.Psi2)):
        if is_traced(Psi):
            continue
        check_covariance(name, checks.finite_array(name, Psi))
        try:
            np.linalg.cholesky(np.asarray(Psi, np.float64))
        except np.linalg.LinAlgError:
            raise ValueError(
                f"{name} is singular, so windows have no density. Add a little to its diagonal."
            ) from None


def windowed_data_for(model: PCCA, data: Any) -> Data | Moments:
    """Convert `data`, and check that it holds a window of the model."""
    if isinstance(data, Moments):
        own_horizon(data, model.horizon)
        data.refuse_other_channels(model, "model")
        return data
    data = data_for(one_model(model), data)
    if max(data.lengths) < 2 * model.horizon:
        raise ValueError(
            f"The model's windows span {2 * model.horizon} samples, but no trial of data has more "
            f"than {max(data.lengths)}. Pass a longer record, or pad it with NaN."
        )
    return data


def _reversal(mean: Array) -> np.ndarray:
    """The rows of one side, with its samples in the opposite order."""
    return np.arange(mean.size // 2).reshape(-1, mean.shape[-1])[::-1].ravel()


def _flat(windows: Array) -> Array:
    return windows.reshape(math.prod(windows.shape[:-2]), *windows.shape[-2:])


def _batched_like(windows: Array, result: Gaussian) -> Gaussian:
    return jax.tree.map(lambda x: x.reshape(windows.shape[:-2] + x.shape[1:]), result)


def _posterior(model: PCCA, windows: dict[int, Array]) -> Gaussian:
    result = kernels.posterior(model.factors(), jax.tree.map(_flat, windows))
    return _batched_like(next(iter(windows.values())), result)


def _predict(model: PCCA, past: Array) -> Gaussian:
    return _batched_like(past, kernels.future_given_past(model.factors(), _flat(past)))


def _states(model: PCCA, stacks: list[Trial]) -> list[StateSequences]:
    def sequences(trial: Trial) -> StateSequences:
        y = jnp.where(trial.is_real[:, None], trial.y, jnp.nan)
        return kernels.state_sequences(model.factors(), y)

    return [each_trial(sequences, trials) for trials in stacks]


def _log_likelihood(model: PCCA, tally: Tally) -> Array:
    factors = model.factors()
    return window_log_likelihood(tally, factors.loadings, factors.roots, factors.mean)


def _sample(model: PCCA, key: Array, *, count: int) -> Draws:
    return kernels.draw(model.factors(), key, count=count)


def _state_space(model: PCCA) -> StateSpace:
    return state_space(model.factors())

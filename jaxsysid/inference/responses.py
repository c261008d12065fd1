"""A model's response to a pulse, to a step and to sinusoids."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float

from ..core import checks
from ..core.calls import is_traced, run
from ..core.labels import Labelled, Labels
from ..core.model import StateSpace, as_model, unlabelled
from ..core.noise import predictor_gain
from ..core.printing import Printable
from ..core.recursion import observability

_BATCH_VALUES = 2**20


class FrequencyResponse(Printable, Labelled):
    """The complex gain `.response` from each input to each output, at each of `.frequencies`."""

    frequencies: Float[Array, " frequencies"]  # In cycles for each unit of `dt`.
    response: Complex[Array, "frequencies outputs inputs"]
    labels: Labels = eqx.field(static=True, default=Labels(), kw_only=True)

    @property
    def n_outputs(self) -> int:
        """The number of output channels."""
        return self.response.shape[-2]

    @property
    def n_inputs(self) -> int:
        """The number of inputs, or of the innovations that stand for them."""
        return self.response.shape[-1]

    @property
    def magnitude(self) -> Float[Array, "frequencies outputs inputs"]:
        """The amplitude of each output over that of each input."""
        return abs(self.response)

    @property
    def phase(self) -> Float[Array, "frequencies outputs inputs"]:
        """In radians, unwrapped along the frequencies."""
        library = self.response.__array_namespace__()
        return library.unwrap(library.angle(self.response), axis=-3)


def impulse_response(
    model: StateSpace, steps: int = 100, *, noise: bool = False
) -> Float[Array, "steps outputs inputs"]:
    """The response `D, C B, C A B, ...` to a pulse of height 1 in each input, for one sample.

    It starts from rest, and is a deviation from the offsets. With `noise=True`, and for a model
    without inputs, the pulse is in the innovation of each output: `K` and `I` stand for `B` and
    `D`. The cost is `O(steps inputs order (order + outputs))`.

    Example:
        >>> import jaxsysid as sid
        >>> sid.impulse_response(sid.StateSpace(A=0.5, B=1, C=1), 4).ravel()
        array([0.  , 1.  , 0.5 , 0.25])
    """
    return _in_time(model, steps, noise, summed=False)


def step_response(
    model: StateSpace, steps: int = 100, *, noise: bool = False
) -> Float[Array, "steps outputs inputs"]:
    """The response to a step of height 1 in each input: the running sum of `impulse_response`.

    Example:
        >>> import jaxsysid as sid
        >>> sid.step_response(sid.StateSpace(A=0.5, B=1, C=1), 4).ravel()
        array([0.  , 1.  , 1.5 , 1.75])
    """
    return _in_time(model, steps, noise, summed=True)


def frequency_response(
    model: StateSpace, frequencies: Any = None, *, noise: bool = False
) -> FrequencyResponse:
    """`C (z I - A)^-1 B + D` at `z = exp(2 pi i frequency dt)`, at `O(order^3)` a frequency.

    Args:
        model: The model.
        frequencies: In cycles for each unit of `dt`, so in Hz when that is in seconds. By default,
            400 that are evenly spaced in the logarithm over the three decades under `1 / (2 dt)`.
        noise: Give the response to the innovations, `C (z I - A)^-1 K + I`, which is also what a
            model without inputs gives.

    Example:
        >>> import jaxsysid as sid
        >>> lag = sid.StateSpace(A=0.5, B=1, C=1, dt=0.1)
        >>> sid.frequency_response(lag, [0.0, 5.0]).magnitude.ravel().round(3)
        array([2.   , 0.667])
    """
    model = as_model(model)
    frequencies = as_frequencies(model, frequencies)
    noise = _driven_by_noise(model, noise, len(frequencies), "frequencies")
    response = run(frequency_gains, unlabelled(model), frequencies * model.dt, noise=noise)
    inputs = innovation_names(model) if noise else model.labels.inputs
    labels = dataclasses.replace(model.labels, inputs=inputs)
    return FrequencyResponse(frequencies, response, labels=labels)


def innovation_names(model: StateSpace) -> tuple[str, ...]:
    """What the innovations are called where they stand for inputs."""
    return tuple(f"innovation of {name}" for name in model.output_names)


def as_frequencies(model: StateSpace, frequencies: Any) -> Any:
    """Check frequencies against the model's sampling rate, or give the default ones."""
    nyquist = 0.5 / model.dt
    if frequencies is None:
        return nyquist * np.geomspace(1e-3, 1, 400)
    frequencies = checks.finite_array("frequencies", frequencies)
    if frequencies.ndim > 1 or frequencies.size == 0:
        raise ValueError(f"frequencies has shape {frequencies.shape}. Pass a non-empty 1-D list.")
    if not is_traced(frequencies) and (top := np.abs(frequencies).max()) > nyquist * (1 + 1e-6):
        raise ValueError(
            f"frequencies reach {top:g}, but a model with dt={model.dt:g} says nothing above "
            f"{nyquist:g}. Pass cycles for each unit of dt: divide radians by 2 pi."
        )
    return frequencies.reshape(-1)


def _driven_by_noise(model: StateSpace, noise: Any, rows: int, argument: str) -> bool:
    """Whether the innovations stand for the inputs, once the result is known to fit in memory."""
    noise = checks.choice("noise", noise, (False, True)) or not model.n_inputs
    checks.limit_elements(
        (rows, max(model.n_outputs, model.order), model.n_outputs if noise else model.n_inputs),
        f"The response at {rows:,} {argument}",
        f"Ask for fewer {argument} at a time, or use modes for a model of many channels.",
    )
    return noise


def _in_time(model: StateSpace, steps: int, noise: bool, *, summed: bool) -> Array:
    model, steps = as_model(model), checks.count("steps", steps)
    noise = _driven_by_noise(model, noise, steps, "steps")
    return run(_pulse_response, unlabelled(model), steps=steps, noise=noise, summed=summed)


def _drive(model: StateSpace, noise: bool) -> tuple[Array, Array]:
    if noise:
        return predictor_gain(model), jnp.eye(model.n_outputs, dtype=model.A.dtype)
    return model.B, model.D


def _pulse_response(model: StateSpace, *, steps: int, noise: bool, summed: bool) -> Array:
    B, D = _drive(model, noise)
    states = observability(model.A.T, B.T, steps)[:-1]
    pulse = jnp.concatenate([D[None], (states @ model.C.T).swapaxes(1, 2)])
    return jnp.cumsum(pulse, axis=0) if summed else pulse


def frequency_gains(
    model: StateSpace, cycles: Float[Array, " frequencies"], *, noise: bool = False
) -> Complex[Array, "frequencies outputs inputs"]:
    """The kernel of `frequency_response`, at frequencies in cycles a sample."""
    B, D = _drive(model, noise)
    identity = jnp.eye(model.order, dtype=B.dtype)

    def gain(cycles: Array) -> Array:
        # Both terms are taken from 1, which keeps the digits of slow poles at low frequencies.
        pencil = jnp.expm1(2j * jnp.pi * cycles) * identity + (identity - model.A)
        return model.C @ jnp.linalg.solve(pencil, B.astype(pencil.dtype)) + D

    batch = max(1, _BATCH_VALUES // model.A.size)
    return lax.map(gain, cycles, batch_size=min(batch, len(cycles)))

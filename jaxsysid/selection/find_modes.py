"""`find_modes`: the modes of a vibration record, with error bars and without choices to make."""

import math
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from ..core import checks
from ..core.data import Data, concrete_data
from ..core.printing import Printable
from ..core.threads import quiet_blas
from ..estimators.adequacy import check_windows
from ..estimators.subspace.fit import fit_subspace
from ..inference.modes import Modes, modes
from .modal_clusters import clearest, persistent_groups
from .modal_poles import Decomposition, Poles
from .modal_record import WindowMoments, signals, suitable_horizon, window_moments

_USUAL_ORDER, _LARGEST_ORDER = 160, 400
_MOST_MODELS = 32


class Diagram(Printable):
    """A stabilisation diagram: one entry for each oscillating pole of each order."""

    order: Int[np.ndarray, " poles"]
    frequency: Float[np.ndarray, " poles"]
    damping: Float[np.ndarray, " poles"]
    stable: Bool[np.ndarray, " poles"]  # Whether it belongs to one of the modes.
    mode: Int[np.ndarray, " poles"]  # The row of that mode, or -1.


class FoundModes(Modes):
    """`Modes` with standard deviations, and the `.diagram` and `.horizon` that gave them."""

    frequency_std: Float[np.ndarray, " modes"]
    damping_std: Float[np.ndarray, " modes"]
    diagram: Diagram
    horizon: int

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"horizon": self.horizon}

    def _table(self) -> dict[str, Any]:
        frequency, damping = super()._table().items()
        stds = ("frequency std", self.frequency_std), ("damping std", self.damping_std)
        return dict([frequency, stds[0], damping, stds[1]])


def find_modes(
    data: Any,
    *,
    horizon: int | None = None,
    max_order: int | None = None,
    ridge: float | None = None,
    max_damping: float = 0.2,
) -> FoundModes:
    """Find the frequency, damping and shape of each mode of vibration in a record.

    One canonical correlation analysis gives a model of every order. A mode is a pole that stays in
    place and keeps its shape as the order grows, and that correlates past and future more than
    noise could. Its standard deviations are the sampling error of the moments, carried to the pole
    to first order. This runs eagerly, at a cost of about
    `O(samples channels^2 + (horizon channels)^3 + max_order^3)`.

    Args:
        data: A `Data`, with or without measured inputs, or the outputs alone.
        horizon: The length of the past and of the future window. By default it covers two periods
            of the slow vibration, as far as the record allows.
        max_order: The largest model. By default twice the states that the data shows, and ten.
        ridge: As for `fit_subspace`. By default it follows the record's noise floor.
        max_damping: Poles that are damped more than this do not count as modes.

    Example:
        >>> import jaxsysid as sid
        >>> structure = sid.datasets.oscillators([2.0, 5.0], damping=0.02, dt=0.02)
        >>> found = sid.find_modes(sid.datasets.sample(structure, 10_000))
        >>> found.frequency.round(1), found.damping.round(2)
        (array([2., 5.]), array([0.02, 0.02]))
    """
    data = concrete_data(
        data,
        "find_modes cannot run under jit, vmap or grad, since the number of modes depends on the "
        "values. Call it on concrete data, or use fit_subspace with an order and a horizon.",
    )
    ridge = None if ridge is None else float(checks.penalty("ridge", ridge))
    max_damping = checks.fraction("max_damping", max_damping, "0.2 for 20%", or_one=True)
    max_order = None if max_order is None else checks.count("max_order", max_order, minimum=3)
    if max_order and max_order > _LARGEST_ORDER:
        raise ValueError(
            f"max_order={max_order} is above the limit of {_LARGEST_ORDER}. Filter the record into "
            "bands, and find the modes of each."
        )
    if max(data.lengths) < 2 * checks.count(
        "horizon", 3 if horizon is None else horizon, minimum=2
    ):
        check_windows(data, 1, horizon or 3)  # In the caller's channels, not the reduced ones.
    reduced, back = signals(data)
    if horizon is None:
        horizon = max(
            suitable_horizon(reduced), math.ceil((max_order or 3) / reduced.n_outputs) + 1
        )
    horizon = int(horizon)
    check_windows(reduced, max_order or 3, horizon)
    moments, feedback = window_moments(reduced, horizon)
    _refuse_too_few(moments, data)

    with quiet_blas(len(moments.cov) // 2):
        decomposition = Decomposition(moments, ridge)
        usual = min(2 * decomposition.significant_states() + 10, _USUAL_ORDER)
        most = max_order or min(usual, (horizon - 1) * reduced.n_outputs)
        orders = np.arange(most, 1, -math.ceil(most / _MOST_MODELS))[::-1]
        poles = decomposition.poles(orders)
        # The margin lets a mode just under the limit keep the poles just over it.
        candidates = np.flatnonzero(np.abs(_damping(poles.rate)) < 1.5 * max_damping)
        groups = persistent_groups(poles.take(candidates), len(orders), moments.windows)
        groups = [candidates[members] for members in groups]
        found = _summarise(decomposition, poles, groups, back, data, max_damping)
    if feedback:
        _refuse_bias(found, reduced, most)
    return found


def _refuse_bias(found: FoundModes, data: Data, order: int) -> None:
    """Filtering both ways looks like feedback too. So ask a fit that feedback cannot bias."""
    options: dict[str, Any] = dict(method="ssarx", stable=False, feedthrough=True)
    model = fit_subspace(data, order=order, horizon=found.horizon, **options).model
    distance = np.abs(found.poles[:, None] - modes(model).poles).min(1)
    speed = 2 * np.pi * found.frequency * data.dt
    allowed = speed * (3 * found.damping_std + 0.1 * np.abs(found.damping) + 1e-3)
    in_band = speed < 0.75 * np.pi  # Beyond that lie the poles of the filter itself.
    if not len(distance) or (in_band & (distance > allowed)).any():
        raise ValueError(
            "u reacts to y: the record shows feedback, which biases the modes. For those of the "
            "structure, use modes(fit_subspace(data).model). For those of the loop as it ran, "
            "leave out u."
        )


def _refuse_too_few(moments: WindowMoments, data: Data) -> None:
    if moments.windows <= len(moments.cov) + 1:
        raise ValueError(
            f"y has too few samples to find modes at horizon={moments.layout.horizon}: its "
            f"{sum(data.lengths)} samples of {data.n_outputs} channels, less any gaps, give "
            f"{moments.windows} windows of {len(moments.cov)} values, so noise would pass for "
            "modes. Pass a longer record or a shorter horizon. Arrays are (time, channel)."
        )


def _damping(rate: np.ndarray) -> np.ndarray:
    return -rate.real / np.abs(rate)


def _summarise(
    decomposition: Decomposition,
    poles: Poles,
    groups: list[np.ndarray],
    back: Float[np.ndarray, "signals outputs"],
    data: Data,
    max_damping: float,
) -> FoundModes:
    """One row for each group: the median over its clearest poles."""
    best = [clearest(poles, members) for members in groups]

    def medians(values: np.ndarray) -> np.ndarray:
        return np.array([np.median(values[members]) for members in best])

    # The errors along the rate and across it are those of the frequency and of the damping.
    chosen, errors = np.concatenate([np.zeros(0, int), *best]), np.zeros((2, len(poles.rate)))
    variance, square = decomposition.rate_errors(poles.take(chosen))
    direction = poles.rate[chosen] / np.abs(poles.rate[chosen])
    excess = (square * direction.conj() ** 2).real
    errors[:, chosen] = np.sqrt(np.maximum([variance + excess, variance - excess], 0) / 2)
    speeds, dampings = np.abs(poles.rate), _damping(poles.rate)

    speed, damping = medians(speeds), medians(dampings)
    rows = [row for row in np.argsort(speed) if abs(damping[row]) <= max_damping]
    best, speed, damping = [best[row] for row in rows], speed[rows], damping[rows]
    mode = np.full(len(speeds), -1)
    for place, row in enumerate(rows):
        mode[groups[row]] = place
    shapes = poles.shapes[[members[0] for members in best]] @ back
    peak = np.take_along_axis(shapes, np.abs(shapes).argmax(1)[:, None], axis=1)
    hertz, ringing = 1 / (2 * np.pi * data.dt), np.sqrt(1 - damping**2)
    return FoundModes(
        frequency=speed * hertz,
        damping=damping,
        shapes=(shapes / peak).astype(complex),
        poles=np.exp(speed * (1j * ringing - damping)),
        frequency_std=medians(errors[0]) * hertz,
        damping_std=medians(errors[1]) * ringing / speed,
        diagram=Diagram(poles.order, speeds * hertz, dampings, mode >= 0, mode),
        horizon=decomposition.moments.layout.horizon,
        labels=data.labels,
    )

"""From the covariance of windows to a subspace fit. A record helps, but is not needed."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ...core.doubling import decays
from ...core.record import Record
from ...core.recursion import observability
from ...core.result import Status, first_failure, seal
from ...core.routes import rarely, select
from ...windows.covariance import Covariance
from ...windows.layout import Layout
from ...windows.survey import Channels
from ..adequacy import window_failure
from ..cca import canonical
from .feedback import shows_feedback
from .input_response import fit_response
from .long_memory import steady_noise
from .realisation import Equations, assemble, centred, shift_invariance
from .result import SubspaceFit
from .slow_noise import follows_noise
from .ssarx import Transition, ssarx_states
from .stability import stabilise
from .states import Halves, States

_MOST_GROWTH = 30  # A simulation that grows more than this drowns what the inputs do.


class Settings(NamedTuple):
    """What fixes the program of a subspace fit."""

    layout: Layout
    rank: int  # The number of states, of which some may be switched off.
    method: str
    stable: bool | str
    feedthrough: bool | None


class Observed(NamedTuple):
    """All that the fits at one horizon share, whatever their orders and ridges."""

    moments: Covariance  # In the columns of the layout.
    channels: Channels
    record: Record | None
    feedback: Bool[Array, ""] | None  # None if it was not looked for.
    halves: Halves | None  # None if the ridge is in the moments, which only "cca" allows.

    @staticmethod
    def of(
        moments: Covariance, channels: Channels, record: Record | None, settings: Settings
    ) -> "Observed":
        """From moments without a ridge."""
        layout = settings.layout
        feedback = None
        if layout.inputs and settings.method != "cca":
            feedback = shows_feedback(moments, layout, record, channels, settings.feedthrough)
        return Observed(moments, channels, record, feedback, Halves.given_inputs(moments, layout))

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether it may pass derivatives on. The gaps of the record are no failure."""
        return jnp.isfinite(self.moments.lower).all() & ~self.channels.unusable


def by_method[T](
    observed: Observed, settings: Settings, cca: Callable[[], T], ssarx: Callable[[], T]
) -> T:
    """The result of whichever method the settings name, or else the data asks for."""
    if settings.method != "auto":
        return cca() if settings.method == "cca" else ssarx()
    return _either("feedback", jnp.asarray(observed.feedback), ssarx, cca())


def _either[T](route: str, needed: Bool[Array, ""], rare: Callable[[], T], usual: T) -> T:
    """`rarely`, for a `rare` that is wrong for the members of a batch that do not need it."""
    return rarely(route, needed, lambda: select(needed, rare(), usual), lambda: usual)


def find_states(observed: Observed, ridge: Float[Array, ""], settings: Settings) -> States:
    """The one decomposition that every order up to `settings.rank` shares."""
    moments, halves, (layout, rank, *_) = observed.moments, observed.halves, settings

    def cca() -> States:
        if halves is not None:
            return States.of(halves.pairs(ridge, rank))
        start, stop = layout.past.start, layout.past.stop
        given_inputs = moments.lower[start:, start:]
        return States.of(canonical(given_inputs, stop - start, rank, moments.ill_conditioned))

    ssarx = partial(ssarx_states, moments, layout, ridge, rank, bool(settings.feedthrough))
    return by_method(observed, settings, cca, ssarx)


def fit_at(observed: Observed, ridge: Float[Array, ""], settings: Settings) -> SubspaceFit:
    """The fit of order `settings.rank` at one ridge."""
    return realise(observed, find_states(observed, ridge, settings), ridge, settings)


def realise(observed: Observed, states: States, ridge: Array, settings: Settings) -> SubspaceFit:
    """The model that has these states."""
    moments, channels = observed.moments, observed.channels
    layout = k, p, m = settings.layout
    ssarx = _is_ssarx(observed, settings)
    equations, O, unexcited = _equations(observed, states, settings)
    noise = None
    if not m and settings.method == "cca":
        noise = steady_noise(equations, states, moments, ridge, layout)

    # Only "cca" lets a ridge stand in for windows that are too few.
    ridged = moments._replace(ridge=moments.ridge + layout.whitened * ridge * ~ssarx)
    code = window_failure(ridged, channels, layout, ridge, states.active.sum())
    y_unit = jnp.tile(channels.std[:p], k)[:, None]
    fit = SubspaceFit(
        model=assemble(equations, O, states.map, moments, channels, layout, noise),
        code=jnp.where(code == 0, first_failure({Status.WEAK_INPUT: unexcited}), code),
        ssarx=ssarx,
        observability=y_unit * O,
        criterion=None,
        horizon_criterion=None,
        _coupling=states.pairs.coupling,
        _past=jnp.tile(channels.scale, k)[:, None] * states.pairs.past,
        _future=y_unit * states.pairs.future,
    )
    return seal(fit)


def _is_ssarx(observed: Observed, settings: Settings) -> Bool[Array, ""]:
    return jnp.asarray(
        observed.feedback if settings.method == "auto" else settings.method == "ssarx"
    )


def _equations(
    observed: Observed, states: States, settings: Settings
) -> tuple[Equations, Float[Array, "future n"], Bool[Array, ""]]:
    """The equations, their observability matrix, and whether an input is nothing but feedback."""
    moments, channels, record, feedback, _ = observed
    layout = k, p, m = settings.layout
    either = partial(by_method, observed, settings)
    fits_D: Array | bool | None = settings.feedthrough
    if fits_D is None:
        fits_D = ~_is_ssarx(observed, settings)
    step = partial(Transition.of, moments, layout, states.map, fits_D)

    def regressed_dynamics() -> tuple[Array, Array]:
        transition = step()
        return transition.state_matrix(), transition.C

    raw, C = either(lambda: (shift_invariance(states.O, p), states.O[:p]), regressed_dynamics)

    def rejected(mirrored: Array) -> Array | bool:
        # A loop keeps its record from growing, so there the windows must speak for the poles.
        if record is None:
            return step().rejects(mirrored, raw, moments.count, k)
        if feedback is None or settings.method == "cca":
            return False
        return feedback & step().rejects(mirrored, raw, moments.count, k)

    A, run_length = stabilise(raw, C, record, channels, settings.stable, rejected)

    def regressed(transition: Transition) -> Equations:
        return centred(A, transition.input_matrix(A), C, transition.D, states.map, moments, layout)

    @cache
    def simulated() -> Equations:
        if not m:
            return centred(A, A[:, :0], C, C[:, :0], states.map, moments, layout)
        if record is None:
            return regressed(step())
        B, D, error = fit_response(A, C, record, channels, run_length, fits_D)
        equations, other = Equations(A, B[:, :m], C, D[:, :m], B[:, m], D[:, m]), regressed(step())
        drowned = follows_noise(equations, other, error, states, moments, layout)
        if isinstance(run_length, jax.Array):  # Otherwise growth is ruled out.
            drowned |= ~decays(A, _MOST_GROWTH ** (1 / record.longest))
        return select(drowned, other, equations)

    def closed_loop() -> tuple[Equations, Array, Array]:
        transition = step()
        consistent = regressed(transition)
        # Consistency is already lost if states are missing, or if the poles were moved far. The
        # error of the model then outweighs the bias of feedback, and a simulation spreads it best.
        rough = transition.is_too_small(moments.count)
        rough |= transition.rejects(A, raw, moments.count, k)
        equations = _either("rough model", rough, simulated, consistent)
        return equations, observability(A, C, k).reshape(k * p, -1), transition.lacks_excitation()

    return either(lambda: (simulated(), states.O, jnp.array(False)), closed_loop)

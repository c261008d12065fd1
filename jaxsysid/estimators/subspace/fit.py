"""`fit_subspace`: a state-space model from the canonical correlations of past and future."""

from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jaxtyping import Array, Int

from ...core import checks
from ...core.calls import is_traced, replace, run
from ...core.data import Data, refuse_empty_channels, refuse_infinities
from ...core.record import Record
from ...core.result import deliver
from ...core.routes import on_one_record, require
from ...windows.layout import Layout
from ...windows.moments import Moments
from ...windows.reading import as_source, own_horizon, packed
from ..adequacy import check_windows, explain_windows, shorter_or_transposed
from .choice import choose_horizons, choose_order, shared_rank
from .kernel import Observed, Settings, find_states, fit_at, realise
from .result import SubspaceFit, truncate
from .windows import observe


def fit_subspace(
    data: Any,
    *,
    order: int | None = None,
    horizon: int | None = None,
    ridge: float = 0.0,
    method: str = "auto",
    stable: bool | str = "auto",
    feedthrough: bool | None = None,
) -> SubspaceFit:
    """Identify a `StateSpace`, with its noise model, by canonical correlation analysis.

    The state is the combination of the last `horizon` samples that correlates most with the next
    `horizon` outputs. In an open loop, `A` and `C` follow from its observability matrix, and `B`
    and `D` from the simulation error. In a closed loop, all four come from regressions on it.
    `Q`, `R` and `S` come from the residuals. The cost is about
    `O(samples channels^2 + (horizon channels)^3)`.

    Args:
        data: A `Data`, the outputs alone, or their `Moments`.
        order: The number of states, at most `(horizon - 1) * outputs`. By default, as many as
            have canonical correlations clearly above chance.
        horizon: The length of the past and of the future window. By default, about twice the
            number of lags of the best ARX fit. Under `jit`, `vmap` or `grad` over the data, both
            `order` and `horizon` must be given.
        ridge: Added to the variance of each standardised channel in the whitening. At 0 this is
            plain CCA; at about 1 it favours strong modes, which suits filtered vibration records.
        method: `"cca"` assumes an open loop, `"ssarx"` also holds under feedback, and `"auto"`
            tests the data for feedback and takes the one that suits it.
        stable: `True` mirrors poles outside the unit circle to the inside, `False` leaves them,
            and `"auto"` mirrors them unless the data shows that the plant is unstable.
        feedthrough: Whether to fit `D`. By default `"cca"` does and `"ssarx"` does not, since a
            controller that reacts within a sample looks just like it.

    Example:
        >>> import jaxsysid as sid
        >>> data = sid.datasets.sample(sid.datasets.random_system(4, 2, 1), 3000)
        >>> train, test = data.split(2 / 3)
        >>> fit = sid.fit_subspace(train, order=4, horizon=10)
        >>> fit.method, bool(sid.score(fit.model, test).min() > 80)
        ('cca', True)
    """
    data = as_source(data, horizon)
    horizon = own_horizon(data, horizon)
    ridge = checks.penalty("ridge", ridge)
    record = packed(data)
    options = method, stable, feedthrough
    if order is None or horizon is None:
        settings, fit = _choose_and_fit(data, record, ridge, order, horizon, *options)
    else:
        settings = subspace_settings(data, order, horizon, *options)
        fit = _fit_given(data, record, ridge, settings)
    return deliver(fit, data, lambda status: explain_windows(status, data, settings.layout.horizon))


class Choice(NamedTuple):
    """An order, which may be 0, and the criteria of whatever was left open."""

    order: int
    criterion: Array | None
    aic: Array | None
    observed: Observed | None = None  # The windows, if the order was chosen from them.


def choose_settings(
    data: Data | Moments, record: Record | Moments, order: Any, horizon: Any, *options: Any
) -> tuple[Settings, Choice]:
    """`subspace_settings`, after choosing an order or a horizon that is None."""
    if (order is None or horizon is None) and any(map(is_traced, jax.tree.leaves(record))):
        raise ValueError(
            "order=None and horizon=None choose the shape of the model from the values of the "
            "data, which jit, vmap and grad hide. Pass both as Python ints; fit_subspace(data) on "
            "a concrete record shows its choice in .order and .horizon."
        )
    least_order, aic = 1 if order is None else checks.count("order", order), None
    longer: list[int] = []
    if horizon is None:
        assert isinstance(data, Data) and isinstance(record, Record)
        subspace_settings(data, 1, 2, *options)  # Refuses what no horizon can mend.
        (horizon, *longer), aic = choose_horizons(data, record, least_order)
    if order is not None:
        return subspace_settings(data, order, horizon, *options), Choice(least_order, None, aic)

    best = None
    for each in (horizon, *longer):
        settings = subspace_settings(data, 1, each, *options)
        order, criterion, observed = choose_order(record, settings)
        if np.isinf(np.asarray(criterion)).all():
            break
        settings = with_found_method(settings._replace(rank=max(order, 1)), observed)
        best = settings, Choice(order, criterion, aic, observed)
        if order < len(criterion) - 1:  # Otherwise the horizon may hide further states.
            break
    return best or _refuse_to_choose(data, horizon)


def with_found_method(settings: Settings, observed: Observed) -> Settings:
    """Once the test for feedback has an answer, the code of one method will do."""
    if settings.method != "auto" or is_traced(observed.feedback):
        return settings
    return settings._replace(method="ssarx" if observed.feedback else "cca")


def _refuse_to_choose(data: Data | Moments, horizon: int) -> NoReturn:
    if isinstance(data, Data):
        refuse_infinities(data)
        refuse_empty_channels(data)
    width = Layout(horizon, data.n_outputs, data.n_inputs).width
    raise ValueError(
        f"y has too few samples to choose an order at horizon={horizon}: its "
        f"{sum(data.lengths)} samples, less any gaps, give no more windows than a window has "
        f"values ({width}), so every correlation is 1. Pass more data, or an order and a ridge. "
        f"{shorter_or_transposed(data)}"
    )


def subspace_settings(
    data: Data | Moments, order: Any, horizon: Any, method: Any, stable: Any, feedthrough: Any
) -> Settings:
    """Check the arguments that fix a subspace fit's program."""
    order, horizon = checks.count("order", order), checks.count("horizon", horizon, minimum=2)
    method = checks.choice("method", method, ("auto", "cca", "ssarx"))
    check_windows(data, order, horizon)
    return Settings(
        Layout(horizon, data.n_outputs, data.n_inputs),
        order,
        "cca" if method == "auto" and not data.n_inputs else method,
        checks.choice("stable", stable, ("auto", True, False)),
        checks.choice("feedthrough", feedthrough, (None, True, False)),
    )


def _fit_given(
    data: Data | Moments, record: Record | Moments, ridge: Any, settings: Settings
) -> SubspaceFit:
    side = settings.layout.width
    return run(fit_record, record, ridge, side=side, gaps_in=data, settings=settings)


def fit_record(record: Record | Moments, ridge: Array, *, settings: Settings) -> SubspaceFit:
    """The kernel of `fit_subspace`."""
    return fit_at(observe(record, ridge, settings), ridge, settings)


@on_one_record()
def _choose_and_fit(
    data: Data | Moments, record: Record | Moments, ridge: Any, *arguments: Any
) -> tuple[Settings, SubspaceFit]:
    settings, (order, criterion, aic, observed) = choose_settings(data, record, *arguments)
    if observed is None:
        fit = _fit_given(data, record, ridge, settings)
    else:
        fit = _fit_chosen(observed, ridge, order, settings)
    return settings, replace(fit, criterion=criterion, horizon_criterion=aic)


def _fit_chosen(observed: Observed, ridge: Any, order: int, settings: Settings) -> SubspaceFit:
    """Fit with a program that the orders near the chosen one share.

    Order 0 gives one state that nothing drives and nothing sees.
    """
    shared = settings._replace(rank=shared_rank(order, settings.layout))
    options: dict[str, Any] = dict(side=settings.layout.width, gaps_in=observed.record)
    fit = run(_fit_first_states, observed, ridge, np.int32(order), settings=shared, **options)
    return truncate(fit, max(order, 1))


def _fit_first_states(
    observed: Observed, ridge: Array, order: Int[Array, ""], *, settings: Settings
) -> SubspaceFit:
    require("gaps", observed.channels.has_gaps)
    return realise(observed, find_states(observed, ridge, settings).first(order), ridge, settings)

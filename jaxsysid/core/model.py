"""`StateSpace`: the one linear model type."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from . import checks, printing
from .calls import is_traced, replace, run
from .doubling import radius_tolerance
from .labels import NO_LABELS, Labelled, Labels, relabelled
from .noise import predictor_gain


class Model(printing.Printable, Labelled):
    """What every kind of model offers. Its arrays are in the units of its data."""

    labels: eqx.AbstractVar[Labels]
    y_offset: eqx.AbstractVar[Any]
    u_offset: eqx.AbstractVar[Any]

    @property
    @abc.abstractmethod
    def order(self) -> int:
        """The number of states."""

    @property
    @abc.abstractmethod
    def n_outputs(self) -> int:
        """The number of output channels."""

    @property
    @abc.abstractmethod
    def n_inputs(self) -> int:
        """The number of input channels."""

    def _facts(self) -> dict[str, Any]:
        batch = self.y_offset.shape[:-1]
        facts: dict[str, Any] = {"batch": batch} if batch else {}
        precision = f"{self.y_offset.dtype}{', traced' * is_traced(self.y_offset)}"
        return facts | {"order": self.order, **printing.channels_and_dt(self), "dtype": precision}


class StateSpace(Model):
    """A linear model in discrete time, as an immutable pytree.

        x[t+1] = A x[t] + B u[t] + w[t]        cov(w) = Q, cov(v) = R, cov(w, v) = S
        y[t]   = C x[t] + D u[t] + v[t]

    Here `y` and `u` are deviations from `y_offset` and `u_offset`. Whatever is not given reads as
    zeros, of width zero without inputs. `R` may be a vector: its diagonal. `P0`, if given, is the
    covariance of the state in operation; a model fitted with inputs remembers it, since it
    depends on how hard they drive the plant. With `output_names` and `input_names`, the columns
    of a frame are matched by name; a fitted model has those of its data.

    Example:
        >>> import jaxsysid as sid
        >>> model = sid.StateSpace(A=[[0.9]], C=[[1.0]], Q=[[0.19]], R=[1.0])
        >>> model.order, model.B.shape, model.K.round(3)
        (1, (1, 0), array([[0.273]]))
    """

    A: Float[Array, "n n"]
    B: Float[Array, "n inputs"]
    C: Float[Array, "outputs n"]
    D: Float[Array, "outputs inputs"]
    Q: Float[Array, "n n"]
    R: Float[Array, "outputs outputs"] | Float[Array, " outputs"]
    S: Float[Array, "n outputs"]
    y_offset: Float[Array, " outputs"]
    u_offset: Float[Array, " inputs"]
    P0: Float[Array, "n n"] | None
    labels: Labels = eqx.field(static=True)

    def __init__(
        self,
        *,
        A: Any,
        C: Any,
        B: Any = None,
        D: Any = None,
        Q: Any = None,
        R: Any = None,
        S: Any = None,
        dt: float = 1.0,
        y_offset: Any = None,
        u_offset: Any = None,
        P0: Any = None,
        output_names: Any = None,
        input_names: Any = None,
        time_unit: str | None = None,
    ):
        given = dict(A=A, B=B, C=C, D=D, Q=Q, R=R, S=S, y_offset=y_offset, u_offset=u_offset, P0=P0)
        arrays = _complete(
            {k: checks.finite_array(k, v) for k, v in given.items() if v is not None}
        )
        for name in given:
            setattr(self, name, arrays.get(name))
        shape = self.n_outputs, self.n_inputs
        self.labels = relabelled(Labels(), shape, dt, output_names, input_names, time_unit)
        _check_noise(self.Q, self.R, self.S)
        if self.P0 is not None:
            check_covariance("P0", self.P0)

    @property
    def order(self) -> int:
        """The number of states."""
        return self.A.shape[-1]

    @property
    def n_outputs(self) -> int:
        """The number of output channels."""
        return self.C.shape[-2]

    @property
    def n_inputs(self) -> int:
        """The number of input channels."""
        return self.B.shape[-1]

    @property
    def K(self) -> Float[Array, "n outputs"]:
        """The steady gain of the predictor `x[t+1] = A x + B u + K (y - C x - D u)`."""
        return run(_batched_gain, unlabelled(self))

    def _facts(self) -> dict[str, Any]:
        facts = super()._facts()
        if self.A.ndim > 2 or not printing.is_concrete(self.A):
            return facts
        if not np.isfinite(np.asarray(self.A)).all():
            return facts | {"values": "NaN, as after a failed fit"}
        if self.order > 300:  # Its eigenvalues would keep the prompt waiting.
            return facts
        radius = np.abs(np.linalg.eigvals(np.asarray(self.A, float))).max(initial=0)
        margin = radius_tolerance(self.A)
        verdict = (
            "stable" if radius < 1 - margin else "grows" if radius > 1 + margin else "marginal"
        )
        return facts | {"radius": f"{radius:.6g} ({verdict})"}


def _batched_gain(model: StateSpace) -> Array:
    return predictor_gain(model) if model.A.ndim == 2 else jax.vmap(_batched_gain)(model)


def unlabelled[M: Model](model: M) -> M:
    """The model as kernels take it."""
    return replace(model, labels=NO_LABELS)


def one_model(model: Any) -> Model:
    """Check that a public function was given one model, of any kind."""
    if hasattr(model, "to_discrete"):
        raise ValueError("model is in continuous time. Pass model.to_discrete(dt).")
    if not isinstance(model, Model):
        remedy = "Pass the fit's .model." if hasattr(model, "model") else "Fit or build one."
        raise ValueError(f"model is a {type(model).__name__}, not a model. {remedy}")
    if model.y_offset.ndim != 1:
        raise ValueError(
            f"model is a batch of shape {model.y_offset.shape[:-1]}. Use jax.vmap over it, or take "
            "one member with jax.tree.map(lambda x: x[i], model)."
        )
    return model


def as_model(model: Any) -> StateSpace:
    """Check that a public function was given one linear model, and give its `StateSpace`."""
    if isinstance(one_model(model), StateSpace):
        return model
    if not hasattr(model, "to_state_space"):
        raise ValueError(
            f"model is a {type(model).__name__}, which is not linear. Pass a StateSpace, such as "
            "one of its components or its linearisation."
        )
    return model.to_state_space()


def state_matrix(source: Any) -> Float[Array, "n n"]:
    """The `A` of a fit or of a model, or a square matrix as it is."""
    source = getattr(source, "model", source)
    return checks.square_matrix("A", as_model(source).A if isinstance(source, Labelled) else source)


def _complete(arrays: dict[str, Any]) -> dict[str, Any]:
    """Check the shapes against each other, and fill in zeros for what is absent."""
    n = len(arrays["A"]) if arrays["A"].ndim else 1
    p = len(arrays["C"]) if arrays["C"].ndim == 2 else 1
    carriers = [arrays[name] for name in "BD" if name in arrays]
    m = (carriers[0].shape[1] if carriers[0].ndim == 2 else 1) if carriers else 0
    R_shape = (p, p) if "R" in arrays and arrays["R"].ndim == 2 else (p,)
    shapes = dict(A=(n, n), B=(n, m), C=(p, n), D=(p, m), Q=(n, n), R=R_shape, S=(n, p))
    shapes |= dict(y_offset=(p,), u_offset=(m,))  # type: ignore[dict-item]
    if "P0" in arrays:
        shapes["P0"] = (n, n)

    on_device = [x for x in arrays.values() if isinstance(x, jax.Array)]
    complete = {}
    for name, shape in shapes.items():
        if name not in arrays:
            complete[name] = jnp.zeros(shape, on_device[0].dtype) if on_device else np.zeros(shape)
            continue
        array = arrays[name]
        # A scalar or a vector may stand for a matrix with one row or one column.
        fits = array.ndim < len(shape) and array.size == max(shape) == np.prod(shape)
        if array.shape != shape and not fits:
            raise ValueError(
                f"{name} has shape {array.shape}, but a model with {n} states, {p} outputs and "
                f"{m} inputs needs {shape}. A sets the states, C the outputs and B the inputs."
            )
        # A copy, so that the model does not change when the caller's array does.
        complete[name] = array.reshape(shape).copy()
    return complete


def check_covariance(name: str, cov: Any, remedy: str = "") -> None:
    """Raise unless a concrete matrix is symmetric and positive semidefinite, up to rounding."""
    if is_traced(cov):
        return
    cov = np.asarray(cov, np.float64)
    scale = np.sqrt(np.abs(np.diag(cov)))
    scale = np.where(scale > 0, scale, 1e-8 * scale.max() or 1)
    unit = cov / np.outer(scale, scale)
    if np.abs(unit - unit.T).max() > 1e-5 or np.linalg.eigvalsh(unit)[0] < -1e-5:
        raise ValueError(
            f"{name} is not symmetric positive semidefinite, so it is not a covariance. "
            + (remedy or "Build it as L @ L.T.")
        )


def _check_noise(Q: Any, R: Any, S: Any) -> None:
    if any(map(is_traced, (Q, R, S))):
        return
    Q, R, S = (np.asarray(x, np.float64) for x in (Q, R, S))
    check_covariance("Q", Q)
    if R.ndim == 2:
        check_covariance("R", R)
    elif (R < 0).any():
        raise ValueError("R is not positive semidefinite: it has a negative variance. Check signs.")
    if S.any():
        if R.ndim == 1:  # The same test, without a square array of outputs.
            S = R = (S / np.maximum(R, 1e-100)) @ S.T
        joint = np.block([[Q, S], [S.T, R]])
        check_covariance("[[Q, S], [S', R]]", joint, "S is too large for Q and R: reduce it.")

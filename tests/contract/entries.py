"""Every estimator and every use of a model, as a function of a record `z` and a scalar `t`.

A new one joins the contract with a line in `ENTRIES`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import equinox as eqx
import jax
import numpy as np
import optax

import jaxsysid as sid

from .. import reference

SAMPLES = 96
DRIVEN = reference.general_model(np.random.default_rng(1), order=2, outputs=2, inputs=1)
FREE = reference.general_model(np.random.default_rng(2), order=2, outputs=3, inputs=0)


def _records():
    rng = np.random.default_rng(0)
    clean = np.c_[(data := sid.datasets.sample(DRIVEN, SAMPLES)).y, data.u]
    gaps = clean.copy()
    gaps[[20, 61], 0] = gaps[40, 2] = np.nan
    # Orthonormal regressors, scaled so that the two singular values above a cut at 2 are tied.
    tied = np.r_[np.linalg.qr(clean[:-1])[0], clean[-1:] / 10] * [12, 12, 5]
    growing = reference.free_response(reference.rotation(1.01, 0.5), np.eye(2), [3, 0], SAMPLES)
    return {
        "clean": clean,
        "gaps": gaps,
        "tied": tied,
        "rank-deficient": clean[:, [0, 0, 2]],
        "growing": np.c_[growing, np.zeros(SAMPLES)] + 0.1 * rng.standard_normal(clean.shape),
    }


RECORDS = _records()


def driven(z):
    return sid.Data(z[:, :2], z[:, 2:])


def varied(model, t):
    return eqx.tree_at(lambda m: (m.A, m.Q), model, (model.A * (1 - t), model.Q * (1 + t)))


def nudged(model, z, t):
    return varied(model, t + z[0, 0] ** 2 / 99)


def pcca():
    return sid.fit_pcca(RECORDS["clean"], order=2, horizon=2).model


@cache
def mixture():
    with jax.core.eval_context():  # The first call may come under a transformation.
        data = sid.datasets.sample(DRIVEN, 400)
        data = sid.Data(np.tanh(data.y), data.u)
        return sid.fit_mixture(data, components=2, key=KEY, **SMALL).model


def streamed(z):
    return sid.moments(z[:50], horizon=3).update(z[50:])


@dataclass
class Entry:
    call: Callable
    records: tuple = ("clean", "gaps")
    closed_form: bool = False  # Then forward mode and second derivatives are checked too.
    differentiable: bool = True


def fit(call, *records):
    return Entry(call, ("clean", "gaps", "rank-deficient", *records), closed_form=True)


SMALL = {"order": 2, "horizon": 3}
FEW_STEPS = {"optimizer": optax.sgd(1e-3), "max_steps": 2}
RIDGES = np.array([1.0, 30, 900])
KEY = jax.random.key(0)

ENTRIES = {
    "fit_dmd": fit(lambda z, t: sid.fit_dmd(driven(z), ridge=t, delays=2, center=True)),
    "fit_dmd, rank": fit(lambda z, t: sid.fit_dmd(z, ridge=t, rank=2), "tied"),
    "fit_dmd, wide": fit(lambda z, t: sid.fit_dmd(z.reshape(8, -1), ridge=t, rank=3)),
    "sweep_dmd": Entry(lambda z, t: sid.sweep_dmd(z, ridges=t * RIDGES, steps=3)),
    "fit_subspace": fit(lambda z, t: sid.fit_subspace(driven(z), ridge=t, **SMALL)),
    "fit_subspace, stable": fit(
        lambda z, t: sid.fit_subspace(z, ridge=t, stable=True, **SMALL), "growing"
    ),
    "fit_subspace, ssarx": Entry(
        lambda z, t: sid.fit_subspace(driven(z), ridge=t, method="ssarx", **SMALL)
    ),
    "sweep_subspace": Entry(lambda z, t: sid.sweep_subspace(z, ridges=t * RIDGES / 30, **SMALL)),
    "fit_pcca": fit(lambda z, t: sid.fit_pcca(z, ridge=t, **SMALL)),
    "cca": fit(lambda z, t: sid.cca(z[:-1], z[1:], rank=1, ridge=t)),
    "moments": Entry(lambda z, t: sid.fit_subspace(streamed(z), order=2, ridge=t)),
    "fit_mixture": Entry(
        lambda z, t: sid.fit_mixture(driven(z + t), components=2, key=KEY, **SMALL),
        differentiable=False,  # Its clusters and its choice among starts are discrete.
    ),
    "refine": Entry(lambda z, t: sid.refine(varied(DRIVEN, t), driven(z), **FEW_STEPS)),
    "refine_pcca": Entry(lambda z, t: sid.refine_pcca(pcca(), z, prior=100 * t, **FEW_STEPS)),
    "forecast": Entry(lambda z, t: sid.forecast(varied(DRIVEN, t), driven(z), 3, u=np.ones(3))),
    "simulate": Entry(lambda z, t: sid.simulate(varied(DRIVEN, t), z[:, 1], key=KEY)),
    "score": Entry(lambda z, t: sid.score(varied(DRIVEN, t), driven(z))),
    "score, steps": Entry(lambda z, t: sid.score(varied(FREE, t), z, steps=2)),
    "forecast, mixture": Entry(lambda z, t: sid.forecast(mixture(), driven(z), 2, u=[t, 1])),
    "simulate, mixture": Entry(lambda z, t: sid.simulate(mixture(), t + z[:, 1], key=KEY)),
    "score, mixture": Entry(lambda z, t: sid.score(mixture(), driven(z + t))),
    "log_likelihood, long": Entry(
        lambda z, t: sid.log_likelihood(varied(FREE, t), z[np.arange(6200) % SAMPLES]), ("clean",)
    ),
    "kalman_filter": Entry(lambda z, t: sid.kalman_filter(varied(FREE, t), z)),
    "kalman_smoother": Entry(lambda z, t: sid.kalman_smoother(varied(FREE, t), z)),
    "log_likelihood": Entry(lambda z, t: sid.log_likelihood(varied(DRIVEN, t), driven(z))),
    "log_likelihood, PCCA": Entry(lambda z, t: sid.log_likelihood(pcca(), t + z)),
    "posterior": Entry(lambda z, t: pcca().posterior(past=t + z[19:21])),
    "backward_model": Entry(lambda z, t: sid.backward_model(nudged(FREE, z, t))),
    "spectral_radius": Entry(lambda z, t: sid.spectral_radius(z[:3] + t)),
    "step_response": Entry(lambda z, t: sid.step_response(nudged(DRIVEN, z, t), 5)),
    "frequency_response": Entry(
        lambda z, t: sid.frequency_response(nudged(DRIVEN, z, t), [0.1, 0.3]).magnitude
    ),
}

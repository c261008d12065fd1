"""The Kalman likelihood and smoother beside dynamax and statsmodels."""

import jax
import numpy as np
from harness import Job, Peer, compare
from scipy.linalg import solve_discrete_lyapunov

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample

SAMPLES, OUTPUTS, ORDER = 20_000, 6, 10
SIZE = f"{SAMPLES:,} x {OUTPUTS}, order {ORDER}"


def problem(gaps=0.0):
    plant = random_system(ORDER, OUTPUTS, noise=0.5)
    model = sid.StateSpace(A=plant.A, C=plant.C, Q=plant.Q, R=np.diag(plant.R))
    y = sample(model, SAMPLES).y
    return model, np.where(np.random.default_rng(0).random(y.shape) < gaps, np.nan, y)


def statsmodels(model, y):
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

    peer = KalmanSmoother(model.n_outputs, model.order)
    peer.bind(np.ascontiguousarray(y))
    peer["design"], peer["transition"] = model.C, model.A
    peer["obs_cov"] = model.R if model.R.ndim == 2 else np.diag(model.R)
    peer["selection"], peer["state_cov"] = np.eye(model.order), model.Q
    peer.initialize_known(np.zeros(model.order), solve_discrete_lyapunov(model.A, model.Q))
    peer.set_smoother_output(0, smoother_state=True, smoother_state_cov=True)
    return peer


def dynamax_parameters(model):
    from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

    P0 = solve_discrete_lyapunov(model.A, model.Q)
    return jax.device_put(
        make_lgssm_params(np.zeros(ORDER), P0, model.A, model.Q, model.C, model.R)
    )


def lazily(build):
    """A peer's set-up runs at its first call, which is not timed."""
    built = []
    return lambda: (built or built.append(build()) or built)[0]()


def likelihood_gradient():
    model, y = problem()

    def dynamax():
        from dynamax.linear_gaussian_ssm import lgssm_filter

        both = jax.jit(jax.value_and_grad(lambda p, y: lgssm_filter(p, y).marginal_loglik))
        arguments = dynamax_parameters(model), jax.device_put(y)
        return lambda: both(*arguments)

    ours, on_device = jax.jit(jax.value_and_grad(sid.log_likelihood)), jax.device_put(model)
    return Job(
        f"likelihood and gradient, {SIZE}",
        (y,),
        lambda y: ours(on_device, y),
        [Peer("dynamax", lazily(dynamax), 100, "dynamax")],
        lambda a, b: np.isclose(a[0], b[0]) and np.allclose(a[1].C, b[1].emissions.weights, 1e-4),
    )


def likelihood():
    model, y = problem()
    peer = Peer("statsmodels", lazily(lambda: statsmodels(model, y).loglike), 10, "statsmodels")
    return Job(
        f"likelihood, {SIZE}", (y,), lambda y: sid.log_likelihood(model, y), [peer], np.isclose
    )


def smoother(gaps=0.0):
    model, y = problem(gaps)

    def with_statsmodels():
        peer = statsmodels(model, y)
        return lambda: peer.smooth().smoothed_state.T

    def with_dynamax():
        from dynamax.linear_gaussian_ssm import lgssm_smoother

        compiled, arguments = (
            jax.jit(lgssm_smoother),
            (dynamax_parameters(model), jax.device_put(y)),
        )
        return lambda: compiled(*arguments).smoothed_means

    peers = [Peer("statsmodels", lazily(with_statsmodels), 2 if gaps else 5, "statsmodels")]
    return Job(
        f"smoother, {SIZE}" + (f", {gaps:.0%} gaps" if gaps else ""),
        (y,),
        lambda y: sid.kalman_smoother(model, y),
        peers if gaps else [*peers, Peer("dynamax", lazily(with_dynamax), 5, "dynamax")],
        lambda states, theirs: np.allclose(states.mean, theirs, atol=1e-6),
    )


def smoother_gaps():
    return smoother(0.1)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    compare([likelihood_gradient, likelihood, smoother, smoother_gaps])

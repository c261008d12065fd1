"""How often `check_residuals` rejects a model, over many records. A right one should get 5%."""

import numpy as np
from scipy.signal import lfilter

import jaxsysid as sid

RECORDS = 400
PLANT = sid.StateSpace(A=0.8, B=1.0, C=1.0, Q=0.16, R=1.0, S=0.4)


def record(rng, samples, u="white", noise="right", gaps=0.0, gain=1.0):
    white, e = rng.standard_normal((2, samples + 200))
    time = np.arange(len(e))
    if noise == "varying":
        e = e * np.exp(np.sin(time / 30))
    if noise == "coloured":
        e = lfilter([0.3], [1, -0.95], e)
    v = lfilter([1, -0.4], [1, -0.8], e)
    inputs = {
        "white": white,
        "smooth": lfilter([0.01], np.poly([0.95, 0.95]), white),
        "sines": np.sin(0.1 * time) + np.sin(0.7 * time + 1),
        "steps": np.repeat(np.sign(white), 50)[: len(e)],
        "feedback": lfilter([1, -0.8], [1, -0.3], white - 0.5 * v),  # u = white - y / 2
    }[u]
    y = gain * lfilter([0, 1], [1, -0.8], inputs) + v
    return sid.Data(np.where(rng.random(len(y)) < gaps, np.nan, y)[200:], inputs[200:])


CASES = [
    *({"u": u} for u in ("white", "smooth", "sines", "steps", "feedback")),
    {"u": "smooth", "gaps": 0.2},
    {"u": "smooth", "noise": "varying"},
    {"u": "smooth", "noise": "coloured"},
    {"u": "white", "gain": 1.3},
    {"u": "sines", "gain": 1.3},
]

if __name__ == "__main__":
    print("| samples | record | not white | not independent | outside limits: own | input |")
    print("|---|---|---|---|---|---|")
    for samples in (150, 1000):
        for case in CASES:
            rng = np.random.default_rng(0)
            found = [
                sid.check_residuals(PLANT, record(rng, samples, **case)) for _ in range(RECORDS)
            ]
            shares = [
                [~r.white for r in found],
                [~r.independent for r in found],
                [abs(r.autocorrelation) > r.autocorrelation_limit for r in found],
                [abs(r.cross_correlation[21:]) > r.cross_correlation_limit for r in found],
            ]
            print(f"| {samples} | {case} |", *(f"{np.mean(x):.1%} |" for x in shares), flush=True)

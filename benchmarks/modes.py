"""`find_modes` beside pyOMA2, and with `modes.py coverage` how often its intervals hold."""

import logging
import os
import sys

os.environ["TQDM_DISABLE"] = "1"

import jax
import numpy as np
from harness import RECORDS, Job, Peer, compare

import jaxsysid as sid
from jaxsysid.datasets import oscillators, sample


def beside_pyoma(name, tolerance):
    """pyOMA2 is given our horizon, and 60 orders in steps of two, which is fewer than we fit."""
    record = np.load(RECORDS / f"{name}.npz")
    y, dt, truth = record["y"], float(record["dt"]), record["ref_fn"]
    horizon = sid.find_modes(y).horizon

    def pyoma():
        from pyoma2.algorithms.ssi import SSI
        from pyoma2.setup.single import SingleSetup

        setup = SingleSetup(y, fs=1 / dt)
        ssi = SSI(name="ssi", method="cov", br=horizon, ordmax=60, step=2, calc_unc=True)
        setup.add_algorithms(ssi)
        setup.run_by_name("ssi")
        return ssi.result.Fn_poles.ravel()

    def check(found, theirs):
        errors = [np.nanmin(np.abs(f / truth[:, None] - 1), 1) for f in (found.frequency, theirs)]
        return errors[0].max() < tolerance and errors[1].max() < 0.01

    return Job(
        f"modes with uncertainties, {name}, {len(y):,} x {y.shape[1]}",
        (y,),
        lambda y: sid.find_modes(sid.Data(y, dt=dt)),
        [Peer("pyOMA2", pyoma, 10, "pyoma2")],
        check,
    )


def palisaden():
    return beside_pyoma("oma_palisaden", 0.01)


def three_storeys():
    return beside_pyoma("oma_3sl", 0.005)


def coverage():
    """Over 200 records a case, with default settings. A mode that is missed is not covered."""
    print("| record | modes found | spurious a record | frequency covered | damping covered |")
    print("|---|---|---|---|---|")
    for frequencies, damping, outputs, noise, samples in (
        ([0.02, 0.05, 0.11], 0.02, 3, 0.1, 10_000),
        ([0.05, 0.12], 0.02, 2, 0.3, 5000),
        ([0.05, 0.12], 0.02, 2, 1.0, 5000),
        ([0.05, 0.12], 0.03, 3, 0.3, 2000),
        ([0.03, 0.09, 0.2], 0.003, 1, 0.1, 20_000),
    ):
        plant = oscillators(frequencies, damping=damping, outputs=outputs, noise=noise)
        truth, rows, spurious = np.array(frequencies), [], 0
        for seed in range(200):
            found = sid.find_modes(sample(plant, samples, seed=seed))
            near = np.abs(found.frequency / truth[:, None] - 1) < 0.05
            frequency = np.abs(found.frequency - truth[:, None]) < 1.96 * found.frequency_std
            damped = np.abs(found.damping - damping) < 1.96 * found.damping_std
            rows.append([x.any(1) for x in (near, near & frequency, near & damped)])
            spurious += len(found.frequency) - near.any(1).sum()
        there, frequency, damped = np.mean(rows, axis=(0, 2))
        case = f"{samples:,} x {outputs}, {len(truth)} modes, damping {damping}, noise {noise}"
        print(f"| {case} | {there:.1%} | {spurious / 200:.2f} | {frequency:.1%} | {damped:.1%} |")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    logging.disable(logging.INFO)
    if "coverage" in sys.argv:
        coverage()
    else:
        compare([palisaden, three_storeys])

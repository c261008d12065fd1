"""Several devices and several processes, each of which takes an interpreter of its own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsysid as sid

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("axes", ["Explicit", "Auto"])
@pytest.mark.parametrize("case", ["over_time", "over_channels", "over_ridges", "over_records"])
def test_four_devices_give_the_dense_answer(case, axes):
    command = [sys.executable, "-m", "tests.contract.sharded", case, axes]
    subprocess.run(command, cwd=ROOT, check=True, timeout=600)


def test_two_processes_give_the_fit_of_the_whole_record(tmp_path):
    y = sid.datasets.sample(sid.datasets.random_system(4, 2), 4001).y
    np.save(tmp_path / "record.npy", y)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "examples/distributed.py", tmp_path / "record.npy", address, "2"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    settings = {"cwd": ROOT, "env": environment, "text": True}
    processes = [subprocess.Popen([*command, r], stdout=subprocess.PIPE, **settings) for r in "01"]
    try:
        printed = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    frequencies = np.array(printed[0].partition("frequencies:")[2].split(), float)
    whole = sid.fit_subspace(y, order=4, horizon=10).model
    assert_allclose(frequencies, sid.modes(whole).frequency, 1e-8)

import sys
from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxsysid as sid
from jaxsysid.core import programs


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits memory mappings.")
def test_a_new_shape_drops_the_programs_only_when_mappings_run_short(monkeypatch, tmp_path):
    cleared = []
    monkeypatch.setattr(programs.jax, "clear_caches", lambda: cleared.append(True))
    monkeypatch.setattr(programs, "_LIMIT", tmp_path / "limit")
    in_use = len(Path("/proc/self/maps").read_text().splitlines())
    for limit, side, expected in (10 * in_use, 37, []), (in_use, 38, [True]), (in_use, 38, [True]):
        (tmp_path / "limit").write_text(str(limit))
        sid.spectral_radius(jnp.eye(side))
        assert cleared == expected

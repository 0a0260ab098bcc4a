"""Shared by the tests and by the examples in docstrings."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from hypothesis import settings

import pgjax

collect_ignore = ["tests/spread.py"]  # a script that the tests launch

os.environ.setdefault("MPLBACKEND", "Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, pg=pgjax)


@pytest.fixture(autouse=True, scope="module")
def _room_for_compiled_code():
    """Each compiled kernel is a memory mapping, and Linux aborts a process at 65,530 of them."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


@pytest.fixture
def x64():
    """Run one test in float64."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def float32():
    """Run one test in float32, even where the suite runs with x64."""
    with jax.enable_x64(False):
        yield

"""Shared by the tests and by the examples in docstrings."""

import os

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

"""Marks for tests that need LIBERO's files or Warp."""

import importlib.util

import pytest

from vlatrace_jax import errors
from vlatrace_jax.envs.libero import sources


def _why_not():
  try:
    sources.find()
  except errors.UserError as error:
    return str(error)
  return ""


needed = pytest.mark.skipif(bool(_why_not()), reason=_why_not())
WARP = pytest.param(
  "warp",
  marks=[
    pytest.mark.slow,
    pytest.mark.skipif(
      importlib.util.find_spec("warp") is None, reason="Warp is not installed"
    ),
  ],
)
ENGINES = ["mujoco", WARP]

"""Marks for tests that need LIBERO's files or Warp."""

import importlib.util

import pytest

from vlatrace_jax import errors
from vlatrace_jax.envs.libero import sources

try:
  _found, _why_not = sources.find(), ""
  ROOTS = {
    "LIBERO_ROOT": _found.libero.folder,
    "ROBOSUITE_ROOT": _found.robosuite.folder,
  }
except errors.UserError as error:
  ROOTS, _why_not = {}, str(error)

needed = pytest.mark.skipif(not ROOTS, reason=_why_not)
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
# Each scene and batch size takes Warp a minute to compile on a CPU.
ENGINES_BUT_LENGTHY_WARP = [
  "mujoco",
  pytest.param("warp", marks=[*WARP.marks, pytest.mark.lengthy]),
]

"""Finds the recordings in the folder that VLATRACE_REFERENCE names."""

import os
import pathlib

import pytest

_NAMED = os.environ.get("VLATRACE_REFERENCE")
ROOT = pathlib.Path(_NAMED).expanduser().absolute() if _NAMED else None
# `.ci/run` accepts no other reason for a parity test to skip.
ABSENT = "the reference folder holds no"


def cases(pattern):
  """Returns a parameter for each matching file, or one that skips."""
  if ROOT is not None and not ROOT.is_dir():
    raise FileNotFoundError(f"VLATRACE_REFERENCE={_NAMED} is not a folder.")
  found = sorted(ROOT.glob(pattern)) if ROOT else []
  if not found:
    reason = f"{ABSENT} {pattern}" if ROOT else "VLATRACE_REFERENCE is not set"
    return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
  return [pytest.param(f, id=f"{f.parent.name}-{f.stem}") for f in found]

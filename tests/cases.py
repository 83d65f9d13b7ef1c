"""Marks the cases of a test for which CI has no time."""

import pytest


def lengthy(*values, **named):
  marks = [pytest.mark.slow, pytest.mark.lengthy]
  return pytest.param(*values, marks=marks, **named)


def lengthy_but(kept, every):
  """Returns every case, with all but the kept ones marked as lengthy."""
  return [it if it in kept else lengthy(it) for it in every]

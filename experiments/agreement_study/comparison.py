"""Pairs episodes with those of the reference, and sums the pairs up."""

import numpy as np
import pandas

from vlatrace_jax import stats
from vlatrace_jax.experiments.agreement_study import trajectories

_MILLIMETRES_PER_METRE = 1000


def pair(
  reference: trajectories.Trajectories, other: trajectories.Trajectories
) -> pandas.DataFrame:
  """Returns a row for each trial. Paths are compared while both last."""
  replans = min(reference.hands.shape[1], other.hands.shape[1])
  offsets = reference.hands[:, :replans] - other.hands[:, :replans]
  chunk_errors = np.abs(reference.first_chunks - other.first_chunks)
  return pandas.DataFrame(
    {
      "trial": range(len(reference.outcomes)),
      "reference_outcome": reference.outcomes,
      "outcome": other.outcomes,
      "reference_steps": reference.steps,
      "steps": other.steps,
      "first_chunk_error": chunk_errors.max(axis=(1, 2)),
      "hand_error_mm": _MILLIMETRES_PER_METRE
      * np.nanmax(np.linalg.norm(offsets, axis=-1), axis=1),
    }
  )


def summarize(pairs: pandas.DataFrame) -> pandas.DataFrame:
  """Returns a row for each variant. A pair with an error is counted apart."""
  rows = []
  for variant, group in pairs.groupby("variant", sort=False):
    has_error = (group.reference_outcome == "error") | (
      group.outcome == "error"
    )
    sound = group[~has_error]
    row = {"variant": variant, "pairs": len(sound), "errors": has_error.sum()}
    if len(sound):
      row |= _measures(sound)
    rows.append(row)
  return pandas.DataFrame(rows)


def _measures(pairs: pandas.DataFrame) -> dict[str, float]:
  in_reference = pairs.reference_outcome == "success"
  in_variant = pairs.outcome == "success"
  gain = stats.paired(
    lost=int((in_variant & ~in_reference).sum()),
    gained=int((in_reference & ~in_variant).sum()),
    pairs=len(pairs),
  )
  return {
    "reference_successes": in_reference.sum(),
    "successes": in_variant.sum(),
    "difference": gain.drop,
    "ci_low": gain.low,
    "ci_high": gain.high,
    "p": gain.p,
    "same_outcome": (in_reference == in_variant).sum(),
    "same_steps": (pairs.reference_steps == pairs.steps).sum(),
    "first_chunk_error_median": pairs.first_chunk_error.median(),
    "first_chunk_error_max": pairs.first_chunk_error.max(),
    "hand_error_mm_median": pairs.hand_error_mm.median(),
    "hand_error_mm_max": pairs.hand_error_mm.max(),
  }

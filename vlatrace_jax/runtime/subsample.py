"""Keeps a few evenly spread steps of an episode of unknown length."""

from typing import Any

import numpy as np


def keep(kept: dict[int, Any], step: int, value: Any, most: int) -> None:
  """Adds a step. Beyond `most`, drops the one that leaves the smallest gap."""
  kept[step] = value
  if len(kept) > most:
    steps = np.array(list(kept))
    gaps = np.append(steps[2:] - steps[:-2], np.inf)  # Keep the newest.
    del kept[steps[1 + np.argmin(gaps)]]

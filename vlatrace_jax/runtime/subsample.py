"""Keeps a few moments of an episode whose length is not yet known."""

from typing import Any

import numpy as np


def keep(kept: dict[int, Any], step: int, value: Any, most: int) -> None:
  """Adds a moment, and drops the one that leaves the least gap if need be."""
  kept[step] = value
  if len(kept) > most:
    steps = np.array(list(kept))
    gaps = np.append(steps[2:] - steps[:-2], np.inf)  # The last goes last.
    del kept[steps[1 + np.argmin(gaps)]]

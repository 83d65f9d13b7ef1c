"""OpenVLA's statistics, the choice among them, and its gripper convention."""

from collections.abc import Mapping
import dataclasses
import hashlib
import re
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.models import options as options_lib

FILE_NAME = "dataset_statistics.json"


@dataclasses.dataclass(frozen=True)
class Bounds:
  """The 1st and 99th percentiles of each value, which map to -1 and 1.

  Attributes:
    low: `[values]`.
    high: `[values]`.
    scaled: Which values are mapped. The others, such as the gripper, are not.
  """

  low: np.ndarray
  high: np.ndarray
  scaled: np.ndarray

  def normalize(self, x: np.ndarray) -> np.ndarray:
    """Maps to [-1, 1], and clips."""
    mapped = 2 * (x - self.low) / (self.high - self.low + 1e-8) - 1
    return np.where(self.scaled, mapped, x).clip(-1, 1)

  def unnormalize(self, x: Any) -> Any:
    """Maps from [-1, 1], in NumPy or JAX."""
    mapped = (x + 1) / 2 * (self.high - self.low) + self.low
    return x.__array_namespace__().where(self.scaled, mapped, x)

  def digest(self, other: "Bounds | None" = None) -> str:
    """Returns a digest of the numbers, and of any `other` that go with them."""
    parts = [dataclasses.astuple(part) for part in (self, other) if part]
    numbers = np.concatenate(parts, axis=1).astype("<f8")
    return hashlib.sha256(numbers.tobytes()).hexdigest()


@dataclasses.dataclass(frozen=True)
class PerDataset:
  """A checkpoint's statistics, for each data set that it was trained on.

  Attributes:
    stored: As in its JSON, by key.
    origin: Their file, for messages.
    widths: How many values the network has for `action` and for `proprio`.
    given: The `unnorm_key` that the user chose, if any.
    ends: The entries that map to -1 and 1.
  """

  stored: Mapping[str, Any]
  origin: str
  widths: Mapping[str, int]
  given: str | None = None
  ends: tuple[str, str] = ("q01", "q99")

  def __post_init__(self) -> None:
    if self.given is not None and self.given not in self.stored:
      unknown = errors.unknown(
        errors.option("unnorm_key"), self.given, self.stored
      )
      raise options_lib.NotFineTunedError(str(unknown))

  @property
  def key(self) -> str | None:
    """The key that holds in every suite: the given one, or the only one."""
    only = next(iter(self.stored)) if len(self.stored) == 1 else None
    return self.given or only

  def resolve(self, suite: str) -> str:
    """Returns the given key, the suite's, or the only one if it may fit."""
    own = [key for key in (suite, f"{suite}_no_noops") if key in self.stored]
    if self.given or own:
      return self.given or own[0]
    # If the only key names another LIBERO suite, this is the wrong checkpoint.
    if self.key and not re.fullmatch(r"libero_[a-z\d]+(_no_noops)?", self.key):
      return self.key
    keys = ", ".join(self.stored) or (
      f"none; pass a file as {errors.option('norm_stats')}"
    )
    raise options_lib.NotFineTunedError(
      f"{self.origin} has no statistics for {suite}. Name the suite's own "
      f"checkpoint, put {{suite}} in {errors.option('checkpoint')}, or choose "
      f"an {errors.option('unnorm_key')} from: {keys}."
    )

  def actions(self, key: str | None) -> Bounds:
    """Returns the actions' bounds."""
    return self._bounds(key, "action")

  def state(self, key: str | None) -> Bounds:
    """Returns the state's bounds."""
    return self._bounds(key, "proprio")

  def _bounds(self, key: str | None, part: str) -> Bounds:
    if key is None:
      raise errors.UserError(
        f"Choose among the statistics of {self.origin} with unnorm_key, or "
        f"call `for_suite`. They are: {', '.join(self.stored) or 'none'}."
      )
    try:
      entry, width = self.stored[key][part], self.widths[part]
      low, high = np.array([entry[end] for end in self.ends], float)
      scaled = np.array(entry.get("mask", [True] * width), bool)
      if not low.shape == scaled.shape == (width,):
        raise ValueError(f"they have {low.size} values and the model {width}")
      if not (np.isfinite(high - low) & (low <= high)).all():
        raise ValueError("the quantiles are not finite and in order")
    except (KeyError, TypeError, ValueError) as error:
      reason = f"there is no {error}" if isinstance(error, KeyError) else error
      raise errors.UserError(
        f"The {part} statistics of {key} in {self.origin} do not fit: "
        f"{reason}. Choose another {errors.option('unnorm_key')} or "
        f"{errors.option('norm_stats')}."
      ) from None
    return Bounds(low, high, scaled)


def to_simulator(actions: Any, opens: int = -1) -> Any:
  """Binarizes the gripper, which the data has from 0 (closed) to 1 (open).

  Args:
    actions: In NumPy or JAX, with the gripper last.
    opens: The simulator's command that opens it, 1 or -1.

  Returns:
    The actions with that command, or its negative.
  """
  xp = actions.__array_namespace__()
  gripper = xp.sign(opens * (actions[..., -1:] - 0.5))
  return xp.concat([actions[..., :-1], gripper], axis=-1)

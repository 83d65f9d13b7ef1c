"""The tabletop on MJX: its images, a sweep, and whether episodes repeat."""

from collections.abc import Iterator
import contextlib
import functools
import tempfile

import numpy as np

from vlatrace_jax import envs
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.experiments.selftests import checking

_SUITE = "tabletop_goal"
_CONDITIONS = ("baseline", "gen_no_image", "target_black")
_TRIALS, _SLOTS = 2, 32
_DRAWN_TASKS = (0, 1, 2, 3)

# docs/selftest.md says how these were chosen.
_MOST_ENDING_DIFFERENTLY = 0.15
_MOST_MEDIAN_MILLIMETRES = 2.0
# For the closest quarter of the episodes, in which no contact magnifies errors.
_MOST_MILLIMETRES_OFF = 0.05
_MOST_MILLIMETRES_BETWEEN_REPEATS = 0.01


def checks(_: checking.Options) -> Iterator[checking.Check]:
  """Yields the checks. The last two share their first sweep."""
  first_sweep = functools.cache(run_sweep)
  yield checking.Check("tabletop/images", _check_images)
  yield checking.Check(
    "tabletop/sweep",
    lambda: compare(
      first_sweep(), checking.read_stored("tabletop"), _MOST_MILLIMETRES_OFF
    ),
  )
  yield checking.Check(
    "tabletop/repeat",
    lambda: compare(
      run_sweep(), first_sweep(), _MOST_MILLIMETRES_BETWEEN_REPEATS
    ),
  )


def record(_: checking.Options) -> dict[str, np.ndarray]:
  """Returns the values to store. The policies' checks take their frames."""
  return _first_frames() | run_sweep()


def run_sweep(physics: str = "mjx") -> dict[str, np.ndarray]:
  """Returns how each episode of a small sweep ends."""
  with tempfile.TemporaryDirectory() as folder:
    results = sweep.run(
      models.load("pi05-tiny", dtype="float32"),
      envs.load(_SUITE),
      conditions=_CONDITIONS,
      trials=_TRIALS,
      physics=physics,
      batch_size=_SLOTS,
      output_dir=folder,
      report=False,
    )
  episodes = results.episodes.sort_values(["condition", "task", "trial"])
  return {
    "outcomes": episodes["outcome"].to_numpy(str),
    "steps": episodes["steps"].to_numpy(int),
    "hands": episodes[["hand_x", "hand_y", "hand_z"]].to_numpy(float),
  }


def compare(
  found: checking.Arrays, expected: checking.Arrays, most_millimetres: float
) -> checking.Outcome:
  """Compares two sweeps. Contact magnifies rounding in many episodes."""
  differing = found["outcomes"] != expected["outcomes"]
  distances = 1000 * np.linalg.norm(found["hands"] - expected["hands"], axis=-1)
  quartile, median = np.quantile(distances, [0.25, 0.5])
  measurements = [
    checking.Measurement(
      "share of other outcomes", differing.mean(), _MOST_ENDING_DIFFERENTLY
    ),
    checking.Measurement(
      "mm between hands, median", median, _MOST_MEDIAN_MILLIMETRES
    ),
    checking.Measurement(
      "mm between hands, lower quartile", quartile, most_millimetres
    ),
    checking.Measurement("errors", np.sum(found["outcomes"] == "error"), 0),
  ]
  equal = np.sum((distances == 0) & (found["steps"] == expected["steps"]))
  note = f"{equal} of {len(distances)} episodes end exactly alike."
  return checking.Outcome(measurements, [note])


def _check_images() -> checking.Outcome:
  found, expected = (
    frames["images"].reshape(-1, *frames["images"].shape[2:])
    for frames in (_first_frames(), checking.read_stored("tabletop"))
  )
  return checking.Outcome(
    checking.image_errors(found, expected, mean=0.3, patch=20)
  )


def _first_frames() -> dict[str, np.ndarray]:
  suite, slots = envs.load(_SUITE), range(len(_DRAWN_TASKS))
  with contextlib.closing(
    suite.open(_DRAWN_TASKS, physics="mujoco", slots=len(slots))
  ) as environment:
    for slot, task in enumerate(_DRAWN_TASKS):
      environment.reset(slot, task, 0)
    observation = environment.observe(slots, ("main", "wrist"))
  instructions = [suite.tasks[task].instruction for task in _DRAWN_TASKS]
  return {
    "instructions": np.array(instructions),
    "images": observation.images,
    "states": observation.state,
  }

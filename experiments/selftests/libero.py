"""One LIBERO scene: each engine's physics, and the renderer's images."""

from collections.abc import Iterator
import contextlib
import dataclasses
import functools
import os
from typing import Any

import numpy as np

from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import sources
from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.physics import engines
from vlatrace_jax.envs.rendering import pool
from vlatrace_jax.experiments.selftests import checking
from vlatrace_jax.system import host

SUITE, TASK = "libero_spatial", 0

_SLOTS = 2
_LIFT = np.tile([0.3, 0.0, 0.3, 0.0, 0.0, 0.1, 1.0], (6, 1))
_HELD_OBJECT = "cookies_1_joint0"
_STORED_SIDE = 64  # Averaging hides how a driver smooths edges and textures.

# docs/selftest.md says how these were chosen.
_MOST_MILLIMETRES_OFF = {"mujoco": 0.1, "warp": 2.0, "mjx": 2.0}
# XLA adds up MJX's scattered values in no fixed order on a GPU.
_MOST_MILLIMETRES_BETWEEN_REPEATS = {"mujoco": 0.0, "warp": 0.0, "mjx": 0.05}
_MOST_OF_MASKS_DIFFERING = 0.01


def renderer_checks(options: checking.Options) -> Iterator[checking.Check]:
  """Yields the check of OpenGL's images and masks."""
  yield checking.Check("renderer", functools.partial(_check_images, options))


def physics_checks(options: checking.Options) -> Iterator[checking.Check]:
  """Yields a check of each engine."""
  for physics in engines.NAMES:
    yield checking.Check(
      f"physics/{physics}", functools.partial(_check_engine, options, physics)
    )


def record(options: checking.Options) -> dict[str, np.ndarray]:
  """Returns the values to store."""
  with _open(options, "mujoco") as environment:
    return _draw(environment) | {"positions": lift(environment)[0]}


def load_suite(options: checking.Options) -> Any:
  """Opens the suite. Files that were named must be there; others may not be."""
  try:
    sources.find(options.libero_root, options.robosuite_root)
  except errors.UserError as error:
    variables = map(os.environ.get, ("LIBERO_ROOT", "ROBOSUITE_ROOT"))
    if any((*options, *variables)):
      raise
    raise checking.NotApplicableError(str(error)) from None
  return envs.load(
    SUITE,
    libero_root=options.libero_root,
    robosuite_root=options.robosuite_root,
  )


def lift(environment: Any) -> np.ndarray:
  """Lifts a box in every slot, and returns where hand and objects end."""
  model, slots = environment.model, range(environment.slots)
  start: Any = envs.load(SUITE).start(TASK, 0)
  environment.place(0, TASK, start)
  # The box starts between the fingers, so that a few steps test friction.
  qpos, held = start.qpos.copy(), model.joint(_HELD_OBJECT).qposadr[0]
  qpos[held : held + 3] = environment.observe([0], ()).state[0, :3]
  qpos[controller.FINGERS] = 0.031, -0.031
  holding = dataclasses.replace(start, qpos=qpos, gripper=np.array([-1.0, 1.0]))
  for slot in slots:
    environment.place(slot, TASK, holding)
  progress = environment.step(
    np.stack([_LIFT] * len(slots)), np.full(len(slots), len(_LIFT))
  )
  if progress.diverged.any():
    raise errors.UserError("The simulation diverged.")
  free_joints = model.jnt_qposadr[model.jnt_type == 0]
  objects = environment.qpos[:, free_joints[:, None] + np.arange(3)]
  hand = environment.observe(slots, ()).state[:, None, :3]
  return np.concatenate([hand, objects], axis=1)


def _open(options: checking.Options, physics: str) -> Any:
  suite = load_suite(options)
  if altered := suite.caveats(TASK):
    raise errors.UserError(f"{altered[0]}.")
  return contextlib.closing(suite.open([TASK], physics=physics, slots=_SLOTS))


def _check_engine(options: checking.Options, physics: str) -> checking.Outcome:
  if physics == "warp" and not engines.has_warp():
    raise checking.NotApplicableError("Warp is not installed.")
  with _open(options, physics) as environment:
    # The same episode in two slots, and then in both again.
    found = np.concatenate([lift(environment), lift(environment)])
  if failed_trial := engines.caveats(physics):
    raise errors.UserError(f"{failed_trial[0]}, so auto does not use it.")

  def millimetres_from(positions: np.ndarray) -> float:
    return 1000 * np.linalg.norm(found - positions, axis=-1).max()

  return checking.Outcome(
    [
      checking.Measurement(
        "mm from the stored episode",
        millimetres_from(checking.read_stored("libero")["positions"]),
        _MOST_MILLIMETRES_OFF[physics],
      ),
      checking.Measurement(
        "mm between repeats",
        millimetres_from(found[0]),
        _MOST_MILLIMETRES_BETWEEN_REPEATS[physics],
      ),
    ]
  )


def _check_images(options: checking.Options) -> checking.Outcome:
  with _open(options, "mujoco") as environment:
    found, again = _draw(environment), _draw(environment)
    renderer = environment.describe()
  stored = checking.read_stored("libero")
  measurements = [
    *checking.image_errors(found["images"], stored["images"], mean=3, patch=25),
    checking.Measurement(
      "share of masks differing",
      np.mean(found["masks"] != stored["masks"], axis=(1, 2)).max(),
      _MOST_OF_MASKS_DIFFERING,
    ),
    checking.Measurement(
      "pixels that do not repeat", np.sum(found["images"] != again["images"]), 0
    ),
  ]
  notes = [f"{renderer['backend']}, {renderer['renderer']}."]
  if renderer["software"] and host.has_nvidia_gpu():
    notes.append(pool.SOFTWARE_ON_A_GPU)
  return checking.Outcome(measurements, notes)


def _draw(environment: Any) -> dict[str, np.ndarray]:
  environment.reset(0, TASK, 0)
  observation = environment.observe([0], ("main", "wrist"), masks=True)
  images = checking.shrink(observation.images[0], _STORED_SIDE)
  return {
    "images": images.round().astype(np.uint8),
    "masks": observation.masks[0],
  }

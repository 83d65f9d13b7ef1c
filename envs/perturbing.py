"""What a perturbation of the scene draws, for every simulator.

A draw gives a direction, and the severity says how far to go in it. So one
trial's perturbations at several severities lie along one line.
"""

import colorsys
import math
from typing import NamedTuple

import mujoco
import numpy as np

from vlatrace_jax import task as task_lib

MOST_DISTRACTORS = 4

# The sizes at a severity of 1. Stored episodes depend on them: see `REVISION`
# in interventions/perturbations.py.
_ORBIT, _TILT, _AIM = np.radians([40, 20, 5])
_ZOOM = 0.2
_LIGHT_TURN, _DIMMING = np.radians(45), (0.2, 0.7)
_HAND_METRES, _HAND_TURN = 0.12, np.radians(30)
_DIRECTIONS = 72
_UP = np.array([0.0, 0.0, 1.0])


class Lighting(NamedTuple):
  """A change of all lights.

  Attributes:
    gain: What their red, green and blue are multiplied by.
    turn: A rotation of their places and directions, `[3, 3]`.
  """

  gain: np.ndarray
  turn: np.ndarray


def rotation(axis: np.ndarray, angle: float) -> np.ndarray:
  """Returns the matrix that turns about a unit vector, by radians."""
  quaternion, matrix = np.zeros(4), np.zeros(9)
  mujoco.mju_axisAngle2Quat(quaternion, np.asarray(axis, float), angle)
  mujoco.mju_quat2Mat(matrix, quaternion)
  return matrix.reshape(3, 3)


def camera_pose(
  perturbation: task_lib.Perturbation,
  position: np.ndarray,
  frame: np.ndarray,
  surface_height: float,
) -> tuple[np.ndarray, np.ndarray]:
  """Moves a camera around the point of the surface that it looks at.

  Args:
    perturbation: Of the camera.
    position: Where the camera is.
    frame: Its axes, as columns. It looks along -z, with x to its right.
    surface_height: That of the table or floor.

  Returns:
    Its new position and frame.
  """
  rng, severity = perturbation.rng(), perturbation.severity
  heading, aim_heading = rng.uniform(0, 2 * np.pi, 2)
  zoom = 1 + severity * _ZOOM * rng.uniform(-1, 1)
  back = frame[:, 2] * (position[2] - surface_height) / frame[2, 2]
  orbit = rotation(_UP, severity * _ORBIT * np.cos(heading))
  orbit = orbit @ rotation(frame[:, 0], severity * _TILT * np.sin(heading))
  aim = rotation(_horizontal(aim_heading), severity * _AIM)
  return position + (zoom * orbit @ back - back), orbit @ frame @ aim


def lighting(perturbation: task_lib.Perturbation) -> Lighting:
  """Dims each colour of the lights by its own share, and swings them aside."""
  rng, severity = perturbation.rng(), perturbation.severity
  axis = _horizontal(rng.uniform(0, 2 * np.pi))
  return Lighting(
    gain=1 - severity * rng.uniform(*_DIMMING, 3),
    turn=rotation(axis, severity * _LIGHT_TURN),
  )


def surface_colours(perturbation: task_lib.Perturbation) -> np.ndarray:
  """Returns the strong colours that the table and the floor tend to."""
  hues = perturbation.rng().random(2)
  return np.array([colorsys.hsv_to_rgb(hue, 0.85, 0.85) for hue in hues])


def shifts(perturbation: task_lib.Perturbation, metres: float) -> np.ndarray:
  """Returns horizontal moves of one length, `[moves, 3]`, to try in turn."""
  headings = perturbation.rng().uniform(0, 2 * np.pi, _DIRECTIONS)
  directions = np.array([_horizontal(heading) for heading in headings])
  return perturbation.severity * metres * directions


def hand_moves(perturbation: task_lib.Perturbation) -> tuple[np.ndarray, float]:
  """Returns the hand's `shifts`, and its turn about the vertical in radians."""
  side = 1 if perturbation.rng(stream=1).random() < 0.5 else -1
  turn = side * perturbation.severity * _HAND_TURN
  return shifts(perturbation, _HAND_METRES), turn


def distractor_count(perturbation: task_lib.Perturbation) -> int:
  """Returns how many distractors are added."""
  return math.ceil(perturbation.severity * MOST_DISTRACTORS)


def _horizontal(heading: float) -> np.ndarray:
  return np.array([np.cos(heading), np.sin(heading), 0.0])

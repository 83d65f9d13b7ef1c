"""The one scene of every tabletop task: an arm, four objects and two places.

The main camera looks along -x at the arm, so its right is +y. Lengths are in
metres, and the table is the plane z = 0.
"""

import functools
from typing import Any, NamedTuple

import mujoco
import numpy as np

OBJECTS = ("cube_1", "cube_2", "ball", "capsule")
SHAPES = ("cube", "cube", "ball", "capsule")
PLACES = ("plate", "mat")
ITEMS = (*OBJECTS, *PLACES)
INSTANCES = ("background", "arm", "gripper", *ITEMS)
CAMERAS = ("main", "wrist")
COLORS = {
  "red": (0.90, 0.15, 0.12),
  "green": (0.15, 0.70, 0.20),
  "blue": (0.15, 0.30, 0.95),
  "yellow": (0.98, 0.85, 0.10),
  "purple": (0.70, 0.20, 0.85),
  "cyan": (0.10, 0.85, 0.90),
}

# Raise it with any change to the physics, the images or the goals, so that a
# run folder never mixes two versions of the tabletop.
REVISION = 1
STEPS_PER_SECOND = 10
SUBSTEPS = 10
RADIUS = 0.02  # Every object is twice this high, and as wide between fingers.
PLACE_RADIUS = 0.045
BASE_X = -0.32
LINK = 0.28
FINGER_TRAVEL = 0.042
# Shoulder, elbow, lift, wrist and two fingers. Free joints follow.
ROBOT_JOINTS = 6

# Armature outweighs the links, so each servo is about critically damped at 35
# radians a second in any pose. Faster fingers would chatter on what they hold.
XML = f"""
<mujoco model="tabletop">
  <compiler angle="radian"/>
  <option timestep="{1 / STEPS_PER_SECOND / SUBSTEPS}"
          integrator="implicitfast" iterations="8" ls_iterations="8"
          tolerance="1e-6"/>
  <statistic extent="1" center="0 0 0"/>
  <visual><map znear="0.002"/></visual>
  <default>
    <geom contype="0" conaffinity="0" friction="1.5" solimp="0.95 0.99 0.001"/>
    <default class="arm"><geom rgba="0.62 0.64 0.70 1" mass="0.03"/></default>
    <default class="gripper">
      <geom rgba="0.13 0.13 0.16 1" mass="0.02" contype="1"/>
      <joint type="slide" armature="0.3"/>
      <position kp="300" kv="19"/>
    </default>
    <default class="object">
      <geom contype="3" conaffinity="1" mass="0.05"/>
    </default>
  </default>
  <worldbody>
    <light pos="0.4 -0.3 1" dir="-0.4 0.3 -1" directional="true"/>
    <camera name="main" pos="0.60 0 0.74" xyaxes="0 1 0 -0.74 0 0.64"
            fovy="26"/>
    <geom name="table" type="plane" size="0 0 1" conaffinity="2"
          rgba="0.72 0.58 0.42 1"/>
    <body name="base" pos="{BASE_X} 0 0" childclass="arm">
      <geom type="cylinder" size="0.03 0.14" pos="0 0 0.14"/>
      <body name="upper_arm" pos="0 0 0.25" gravcomp="1">
        <joint name="shoulder" armature="0.1"/>
        <geom type="capsule" size="0.014" fromto="0 0 0 {LINK} 0 0"/>
        <body name="forearm" pos="{LINK} 0 0" gravcomp="1">
          <joint name="elbow" armature="0.05"/>
          <geom type="capsule" size="0.011"
                fromto="0 0 -0.02 {LINK} 0 -0.02"/>
          <body name="quill" pos="{LINK} 0 -0.25" gravcomp="1">
            <joint name="lift" type="slide" armature="0.15"/>
            <geom type="cylinder" size="0.007 0.09" pos="0 0 0.155"/>
            <body name="hand" childclass="gripper" gravcomp="1">
              <joint name="wrist" type="hinge" armature="0.005"/>
              <geom type="capsule" size="0.011"
                    fromto="0 -0.044 0.056 0 0.044 0.056"/>
              <camera name="wrist" pos="0.05 0 0.062"
                      xyaxes="0 1 0 -0.89 0 0.45" fovy="95"/>
              <body name="left_finger" gravcomp="1">
                <joint name="left_finger" axis="0 -1 0"/>
                <geom type="box" size="0.014 0.004 0.031" pos="0 -0.005 0.019"/>
              </body>
              <body name="right_finger" gravcomp="1">
                <joint name="right_finger" axis="0 1 0"/>
                <geom type="box" size="0.014 0.004 0.031" pos="0 0.005 0.019"/>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
    <body name="cube_1" childclass="object">
      <freejoint/><geom type="box" size="{RADIUS} {RADIUS} {RADIUS}"/>
    </body>
    <body name="cube_2" childclass="object">
      <freejoint/><geom type="box" size="{RADIUS} {RADIUS} {RADIUS}"/>
    </body>
    <body name="ball" childclass="object">
      <freejoint/><geom type="sphere" size="{RADIUS}"/>
    </body>
    <body name="capsule" childclass="object">
      <freejoint/>
      <geom type="capsule" size="{RADIUS}" fromto="-0.017 0 0 0.017 0 0"/>
    </body>
    <body name="plate" mocap="true">
      <geom type="cylinder" size="{PLACE_RADIUS} 0.001"
            rgba="0.97 0.97 0.95 1"/>
    </body>
    <body name="mat" mocap="true">
      <geom type="box" size="{PLACE_RADIUS} {PLACE_RADIUS} 0.001"
            rgba="0.36 0.24 0.17 1"/>
    </body>
  </worldbody>
  <actuator>
    <position joint="shoulder" kp="150" kv="8.2"/>
    <position joint="elbow" kp="75" kv="4.1"/>
    <position joint="lift" kp="300" kv="16"/>
    <position joint="wrist" kp="12" kv="0.5"/>
    <position joint="left_finger" class="gripper"/>
    <position joint="right_finger" class="gripper"/>
  </actuator>
</mujoco>
"""
_ROLLING_RESISTANCE = 3e-4


class Configuration(NamedTuple):
  """All that a camera can see. Fields may have leading axes.

  Attributes:
    qpos: The robot's joints, then each object's position and wxyz quaternion.
    places: The x and y of each of `PLACES`, `[2, 2]`.
    colors: Each object's index into `COLORS`, `[4]`.
  """

  qpos: Any
  places: Any
  colors: Any


@functools.cache
def model() -> mujoco.MjModel:
  """Returns the compiled scene, which is shared: copy it before changing it."""
  compiled = mujoco.MjModel.from_xml_string(XML)
  # Cheaper than rolling friction, which would double the rows of each contact.
  for name in ("ball", "capsule"):
    first = compiled.body(name).dofadr[0]
    compiled.dof_damping[first + 3 : first + 6] = _ROLLING_RESISTANCE
  return compiled


def instance_of_geom() -> np.ndarray:
  """Returns each geom's index into `INSTANCES`."""
  compiled = model()

  def instance(body: int) -> str:
    name = compiled.body(body).name
    if name == "world":
      return "background"
    if name in ITEMS:
      return name
    return "gripper" if body >= compiled.body("hand").id else "arm"

  return np.array([INSTANCES.index(instance(b)) for b in compiled.geom_bodyid])


def object_positions(qpos: Any) -> Any:
  """Returns the objects' centres, `[..., 4, 3]`."""
  free = qpos[..., ROBOT_JOINTS:]
  return free.reshape(*qpos.shape[:-1], len(OBJECTS), 7)[..., :3]

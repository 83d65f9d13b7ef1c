"""A short trial of an engine: does it agree with `mujoco`, and repeat itself?

The scene needs no files. An arm with a Panda's joints carries a block in its
fingers, while other objects come to rest on a table.
"""

from collections.abc import Callable
import pathlib
from typing import NamedTuple

import mujoco
import numpy as np

from vlatrace_jax.envs.physics import controller
from vlatrace_jax.envs.physics import engine
from vlatrace_jax.envs.physics import mujoco_engine

SLOTS = 16

_SCENE = pathlib.Path(__file__).parent / "data" / "trial.xml"
_GRIP_SITE = "grip"
_ACTIONS = np.tile([0.4, -0.3, 0.4, 0.1, 0.0, 0.2, 1.0], (4, 1))
# In metres. The hand travels 19 mm, and a block that slips falls far more.
_TOLERANCE = 1e-3

Build = Callable[[engine.PhysicsScene, int], engine.Engine]


class Fault(NamedTuple):
  """Why an engine is not to be trusted here.

  Attributes:
    reason: A clause, for messages.
    can_run: Whether the engine gives results at all.
  """

  reason: str
  can_run: bool = True


def run(build: Build, slots: int = SLOTS) -> Fault | None:
  """Tries the engine that `build` creates, and returns its fault, if any."""
  scene, start = _scene()
  expected = _roll_out(mujoco_engine.MujocoEngine(scene, 1), start, slots=1)
  try:
    candidate = build(scene, slots)
    first = _roll_out(candidate, start, slots)
    second = _roll_out(candidate, start, slots)
  except Exception as error:  # Drivers and compilers raise many kinds.
    cause = f"{type(error).__name__}: {error}".splitlines()[0][:300]
    return Fault(f"a short trial stopped with {cause}", can_run=False)
  if first.diverged.any():
    return Fault("a short trial diverged")
  distance = np.abs(first.body_pos - expected.body_pos).max()
  if not distance <= _TOLERANCE:
    return Fault(f"a short trial ended {1000 * distance:.1f} mm from mujoco's")
  # Every slot ran the same episode twice, so all must be equal to the bit.
  endings = np.concatenate([first.qpos, second.qpos])
  if (endings != endings[0]).any():
    return Fault("the same episode did not repeat in a short trial")
  return None


def _roll_out(
  simulator: engine.Engine, start: engine.Start, slots: int
) -> engine.StepResult:
  """Runs the same episode in every slot, and returns how it ends."""
  for slot in range(slots):
    simulator.reset(slot, start)
  results = [
    simulator.step(np.arange(slots), np.tile(action, (slots, 1)))
    for action in _ACTIONS
  ]
  diverged = np.any([result.diverged for result in results], axis=0)
  return results[-1]._replace(diverged=diverged)


def _scene() -> tuple[engine.PhysicsScene, engine.Start]:
  spec = mujoco.MjSpec.from_string(_SCENE.read_text())
  model = spec.compile()
  for body in list(spec.worldbody.bodies):
    if body.name != "base":
      spec.delete(body)
  scene = engine.PhysicsScene(
    model=model,
    arm=spec.compile(),
    grip_site=_GRIP_SITE,
    fixtures=(model.body("table").id,),
  )

  data = mujoco.MjData(model)
  data.qpos[: controller.ARM_JOINTS] = controller.HOME_POSTURE
  data.qpos[controller.FINGERS] = 0.02, -0.02
  mujoco.mj_kinematics(model, data)
  grip, block = data.site(_GRIP_SITE), data.joint("block")
  block.qpos[:3] = grip.xpos
  mujoco.mju_mat2Quat(block.qpos[3:], grip.xmat)
  start = engine.Start(
    qpos=data.qpos.copy(),
    qvel=np.zeros(model.nv),
    seen_qpos=data.qpos.copy(),
    seen_fingers=data.qpos[controller.FINGERS].copy(),
    fixture_pos=model.body_pos[list(scene.fixtures)],
    fixture_quat=model.body_quat[list(scene.fixtures)],
    gripper=np.array([-1.0, 1.0]),  # Closed.
    goal_rotation=grip.xmat.reshape(3, 3).copy(),
  )
  return scene, start

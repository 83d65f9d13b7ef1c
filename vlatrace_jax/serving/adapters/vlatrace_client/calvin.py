"""CALVIN, with the masks that PyBullet draws and calvin_env throws away."""

from __future__ import annotations

from typing import Any

import numpy as np
import pybullet
from vla_eval.benchmarks.calvin import benchmark
from vlatrace_client import probing

_BLOCKS = ["block_red", "block_blue", "block_pink"]
_LINKS = {
  "slide_link": "slider",
  "drawer_link": "drawer",
  "button_link": "button",
  "switch_link": "switch",
  "led_link": "led",
  "light_link": "lightbulb",
  "plank_link": "shelf",
}
_INSTANCES = ["background", *_BLOCKS, *_LINKS.values(), *probing.ROBOT]


def targets(subtask: str) -> list[str]:
  """Returns what a subtask's instruction names. "The block" is any of them."""
  words = subtask.split("_")
  if "led" in words:
    return ["button", "led"]
  if "lightbulb" in words:
    return ["switch", "lightbulb"]
  if words[0] in ("move", "open", "close"):
    return [words[1]]
  blocks = [
    block for block in _BLOCKS if block[len("block_") :] in words
  ] or _BLOCKS
  return blocks + {"slider": ["shelf"], "drawer": ["drawer"]}.get(words[-1], [])


class Calvin(probing.Probing, benchmark.CALVINBenchmark):
  """See `probing.Probing`."""

  def pick(self, tasks: list[dict], task: int, trial: int) -> dict:
    """See `probing.Probing`."""
    # vla-eval sends lists, but not the tuple that CALVIN makes.
    return {
      **tasks[trial],
      "eval_sequence": list(tasks[trial]["eval_sequence"]),
    }

  def draw_masks(self, raw: Any, cameras: dict[str, Any]) -> dict[str, Any]:
    """See `probing.Probing`."""
    simulator, masks = self._env.unwrapped, {}
    owners = self._owners(simulator)
    for camera in simulator.cameras:
      if (key := f"rgb_{camera.name}") in cameras:
        fixed = hasattr(camera, "viewMatrix")
        # At the image's size: vla-eval enlarges the wrist camera's.
        height, width, _ = cameras[key].shape
        ids = pybullet.getCameraImage(
          width,
          height,
          camera.viewMatrix if fixed else camera.view_matrix,
          camera.projectionMatrix if fixed else camera.projection_matrix,
          flags=pybullet.ER_SEGMENTATION_MASK_OBJECT_AND_LINKINDEX,
          physicsClientId=simulator.cid,
        )[4]
        ids = np.reshape(ids, (height, width))
        masks[key] = probing.relabel(ids, owners, _INSTANCES)
    subtask = self._eval_sequence[self._subtask_idx]
    return {
      "masks": masks,
      "instances": _INSTANCES,
      "targets": targets(subtask),
    }

  @staticmethod
  def _owners(simulator: Any) -> dict[int, str]:
    """Names PyBullet's ids, which have the link, from -1, above bit 24."""
    owners = {
      thing.uid: thing.name for thing in simulator.scene.movable_objects
    }
    robot = simulator.robot.robot_uid
    owners[robot] = "arm"
    for body in range(pybullet.getNumBodies(simulator.cid)):
      # The cylinder under the robot is a body that calvin_env keeps no id of.
      if pybullet.getBodyInfo(body, simulator.cid)[0] == b"link0":
        owners[body] = "mount"
    for body in [
      robot,
      *(thing.uid for thing in simulator.scene.fixed_objects),
    ]:
      for link in range(pybullet.getNumJoints(body, simulator.cid)):
        name = pybullet.getJointInfo(body, link, simulator.cid)[12].decode()
        part = "arm" if name.startswith("panda_link") else "gripper"
        owner = part if body == robot else _LINKS.get(name, "background")
        owners[body + ((link + 1) << 24)] = owner
    return owners

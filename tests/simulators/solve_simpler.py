"""Solves SimplerEnv's tasks by script, in the simulator's own actions.

Usage: solve_simpler.py FILE TASK... It knows nothing of vla-eval or of us.
"""

import json
import pathlib
import sys

import numpy as np
from scipy.spatial.transform import Rotation
import simpler_env

DOWN = Rotation.from_euler("y", np.pi / 2)
# A turn about two axes, so that their order and signs show in the hand's path.
TURNED = Rotation.from_euler("xyz", [0, -0.15, 0.6]) * DOWN


def split(pose):
  return pose.p, Rotation.from_quat(pose.q[[1, 2, 3, 0]])


def solve(name):
  environment = simpler_env.make(name, obs_mode="none")
  environment.reset(options={"obj_init_options": {"episode_id": 0}})
  world = environment.unwrapped
  arm = world.agent.controller.controllers["arm"]
  to_base = world.agent.robot.pose.inv()
  source = (to_base * world.source_obj_pose).p
  target = (to_base * world.target_obj_pose).p
  if "spoon" in name:  # Its neck is too thin to hold, so take the handle.
    source = source - np.array([0.035, 0, 0])
  heights = [world.episode_source_obj_bbox_world[2]]
  heights.append(world.episode_target_obj_bbox_world[2])
  up = np.array([0, 0, 0.06])
  release = target + np.array([0, 0, np.abs(heights).sum() / 2 + 0.008])
  legs = [  # Where to, whether open, and in how many steps.
    (source + up, DOWN, True, 7),
    (source, DOWN, True, 5),
    (source, DOWN, True, 2),
    (source, DOWN, False, 4),
    (source + up, DOWN, False, 3),
    (release + up / 2, TURNED, False, 8),
    (release, TURNED, False, 3),
    (release, TURNED, False, 3),
    (release, TURNED, True, 3),
    (release + up, TURNED, True, 4),
  ]
  steps = []
  for place, turn, is_open, count in legs:
    for left in range(count, 0, -1):
      now, turned = split(arm._target_pose)
      move = (place - now) / left
      rotation = (turn * turned.inv()).as_rotvec() / left
      hand, hand_turn = split(arm.ee_pose_at_base)
      world.step_action(np.array([*move, *rotation, 1 if is_open else -1]))
      aim, aim_turn = split(arm._target_pose)
      steps.append(
        {
          "hand": hand.tolist(),
          "hand_turn": hand_turn.as_rotvec().tolist(),
          "move": [*move.tolist(), *rotation.tolist()],
          "aim": aim.tolist(),
          "aim_turn": aim_turn.as_rotvec().tolist(),
          "is_open": is_open,
        }
      )
  assert world.evaluate()["success"], f"The script does not solve {name}."
  environment.close()
  return steps


if __name__ == "__main__":
  file, *names = sys.argv[1:]
  pathlib.Path(file).write_text(json.dumps([solve(name) for name in names]))

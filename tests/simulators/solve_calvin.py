"""Solves a chain of CALVIN by script, in the simulator's own `rel_actions`.

Usage: solve_calvin.py FILE DATA. Of vla-eval it takes only the start.
"""

import json
import pathlib
import sys

import hydra
import numpy as np
from omegaconf import OmegaConf
from scipy.spatial.transform import Rotation
from vla_eval.benchmarks.calvin import benchmark

START = {
  "led": 0,
  "lightbulb": 0,
  "slider": "left",
  "drawer": "open",
  "red_block": "table",
  "blue_block": "table",
  "pink_block": "slider_left",
  "grasped": 0,
}
CHAIN = [
  "rotate_red_block_right",
  "lift_red_block_table",
  "stack_block",
  "unstack_block",
  "place_in_drawer",
]
SCALE = np.repeat([0.02, 0.05], 3)
UP = np.array([0, 0, 0.07])
OVER_THE_DRAWER = np.array([0.18, -0.26, 0.5])


def legs(world):
  """Yields where to go, the hand's yaw there, whether open, and a wait."""

  def block(colour):
    about = world.get_info()["scene_info"]["movable_objects"][f"block_{colour}"]
    yaw = Rotation.from_quat(about["current_orn"]).as_euler("xyz")[2]
    return np.array(about["current_pos"]), yaw

  red, red_yaw = block("red")
  yield red + UP, red_yaw, True, 0
  yield red, red_yaw, True, 3
  yield red, red_yaw, False, 8
  yield red, red_yaw - 1.2, False, 2
  blue, yaw = block("blue")[0], red_yaw - 1.2
  yield red + UP, yaw, False, 0
  yield blue + UP, yaw, False, 3
  yield blue + 0.75 * UP, yaw, False, 2
  yield blue + 0.75 * UP, yaw, True, 8
  red = block("red")[0]
  yield red, yaw, True, 1
  yield red, yaw, False, 8
  yield red + UP / 2, yaw, False, 0
  yield OVER_THE_DRAWER, red_yaw, False, 2
  yield OVER_THE_DRAWER, red_yaw, True, 20


def actions(world):
  """Yields moves at up to 80% of the largest that CALVIN's data has."""
  robot = world.robot
  for place, yaw, is_open, wait in legs(world):
    goal = np.array([*place, np.pi, 0, yaw])
    while True:
      way = goal - np.concatenate([robot.target_pos, robot.target_orn])
      way[3:] = (way[3:] + np.pi) % (2 * np.pi) - np.pi
      steps = np.abs(way / SCALE).max() / 0.8
      yield [*(way / SCALE / max(steps, 1)), 1 if is_open else -1]
      wait -= steps <= 1
      if wait < 0:
        break


def solve(data):
  config = OmegaConf.load(pathlib.Path(data) / ".hydra/merged_config.yaml")
  config.cameras = {}
  world = hydra.utils.instantiate(
    config.env, show_gui=False, use_vr=False, use_scene_info=True, use_egl=False
  )
  oracle = hydra.utils.instantiate(config.tasks)
  robot_obs, scene_obs = benchmark._get_env_state_for_initial_condition(START)
  seen = world.reset(robot_obs=robot_obs, scene_obs=scene_obs)
  begun, steps, ends = world.get_info(), [], []
  for action in actions(world):
    hand, robot = seen["robot_obs"], world.robot
    seen, _, _, info = world.step(np.array(action))
    steps.append(
      {
        "hand": hand[:3].tolist(),
        "hand_turn": Rotation.from_euler("xyz", hand[3:6]).as_rotvec().tolist(),
        "move": action[:6],
        "aim": robot.target_pos.tolist(),
        "aim_turn": Rotation.from_euler("xyz", robot.target_orn)
        .as_rotvec()
        .tolist(),
        "is_open": action[6] > 0,
      }
    )
    if oracle.get_task_info_for_set(begun, info, {CHAIN[len(ends)]}):
      begun = info
      ends.append(len(steps))
      if len(ends) == len(CHAIN):
        return {"steps": steps, "ends": ends}
      # vla-eval adds a subtask's moves to where the hand is, not to its aim.
      robot.target_pos, robot.target_orn = np.split(
        seen["robot_obs"][:6].copy(), 2
      )
  raise AssertionError(f"The script ends subtasks only at the steps {ends}.")


if __name__ == "__main__":
  pathlib.Path(sys.argv[1]).write_text(json.dumps(solve(sys.argv[2])))

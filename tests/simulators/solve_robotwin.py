"""Rings RoboTwin's bell by script, in the simulator's own poses.

Usage: solve_robotwin.py FILE. Of vla-eval it takes only the start.
"""

import json
import os
import pathlib
import sys
from unittest import mock

import numpy as np
from vla_eval.benchmarks.robotwin import benchmark

benchmark.ROBOTWIN_ROOT = os.environ["VLATRACE_ROBOTWIN_ROOT"]
# Ray tracing and the expert's planner would need a GPU.
ON_A_CPU = {"skip_expert_check": True, "fast_render": True}
DOWN = [-0.5, 0.5, -0.5, -0.5]  # With w first.


def solve():
  starter = benchmark.RoboTwinBenchmark(
    "click_bell", test_num=1, fast_init=False, **ON_A_CPU
  )
  starter._recorder = mock.Mock()  # Its runner would give it one.
  starter.reset(starter.get_tasks()[0])
  world = starter._env
  top = np.array(world.bell.get_contact_point(0)[:3])
  poses = np.array(
    [[*world.get_arm_pose(side), 1] for side in ("left", "right")]
  )
  # Success would stop a step halfway, and the whole step is to be recorded.
  steps, checks, check = [], [], world.check_success
  world.check_success = lambda: checks.append(check())
  for height in (0.25, 0.19, 0.145, 0.125):
    poses[:, 2] += 0.02  # The other arm rises: mplib cannot plan to stay still.
    poses[int(top[0] > 0)] = [*top[:2], top[2] + height, *DOWN, 0]
    world.take_action(poses.ravel(), action_type="ee")
    joints = world.robot.get_left_arm_jointState()
    joints += world.robot.get_right_arm_jointState()
    steps.append(
      {"poses": poses.tolist(), "joints": np.reshape(joints, (2, 7)).tolist()}
    )
    if any(checks):
      return steps
  raise AssertionError(f"The script does not ring the bell: {steps}")


if __name__ == "__main__":
  pathlib.Path(sys.argv[1]).write_text(json.dumps(solve()))

"""Classes for vla-eval that run where its simulators, or PyTorch, are absent.

Each replaces only the simulator under one of our client classes.
"""

import json
import os
import sys
import types

import numpy as np
from vla_eval.benchmarks import base
from vla_eval.benchmarks.libero import benchmark as stock
from vlatrace_client import libero
from vlatrace_client import probing
from vlatrace_client import robotwin
from vlatrace_client import simpler

Thing = types.SimpleNamespace


class Drifting(stock.LIBEROBenchmark):
  """A point that succeeds by ending up to the right of where it began."""

  def get_tasks(self):
    names = json.loads(os.environ["INSTRUCTIONS"])
    return [
      {"name": name, "suite": self.suite, "task_id": number}
      for number, name in enumerate(names)
    ]

  def reset(self, task):
    rng = np.random.RandomState([task["task_id"], task["episode_idx"]])
    self._hand, self._moved, self._steps = rng.uniform(-1, 1, 3), 0, 0

  def step(self, action):
    self._hand += 0.1 * action["actions"][:3]
    self._moved += action["actions"][0]
    self._steps += 1
    done = self._steps > 5 and self._moved > 0
    return base.StepResult(None, 0.0, bool(done), {})

  def make_obs(self, raw, task):
    waves = np.sin(np.arange(256).reshape(16, 16, 1) / 40 + 5 * self._hand)
    image = (127 + 127 * waves).astype(np.uint8)
    return {
      "images": {"agentview": image, "wrist": 255 - image},
      "states": np.pad(self._hand, (0, 5)),
      "task_description": task["name"],
    }


class Listed(probing.Probing, Drifting):
  def pick(self, tasks, task, trial):
    return tasks[task]


class Dying(Listed):
  def step(self, action):
    if self._task["trial"] == 1 and self._steps == 2:
      os._exit(0)
    return super().step(action)


class Libero(libero.Libero):
  """The original LIBERO, whose list of tasks alone would need PyTorch."""

  def _init_libero(self):
    task = Thing(**json.loads(os.environ["LIBERO_TASK"]))
    self._task_suite = Thing(
      n_tasks=1,
      get_task=lambda _: task,
      get_task_init_states=lambda _: np.load(task.init_states),
    )


def _segmentation(*ids):
  """Returns SAPIEN's picture of ids, with a band of rows for each."""
  bands = np.repeat(ids, 24 // len(ids)).astype(np.uint32)
  return np.zeros((24, 32, 4), np.uint32) + bands[:, None, None] * [0, 1, 0, 0]


class _Bridge:
  control_mode = "arm_pd_ee_target_delta_pose_align2_gripper_pd_joint_pos"
  robot_uid = "widowx"
  rgb_always_overlay_objects = ("sink",)
  episode_source_obj, episode_target_obj = Thing(name="cup"), Thing(name="sink")
  links = (Thing(id=3, name="wrist_link"), Thing(id=4, name="left_finger_link"))
  agent = Thing(robot=Thing(get_links=lambda: _Bridge.links))

  def __init__(self, name, max_episode_steps, **_):
    self.unwrapped, self._left = self, max_episode_steps

  def get_actors(self):
    return [Thing(id=1, name="sink"), Thing(id=2, name="cup")]

  def get_language_instruction(self):
    return "put the cup in the sink"

  def reset(self, options):
    self._trial = options["obj_init_options"]["episode_id"]
    view = {"Segmentation": _segmentation(1, 2, 3, 4)}
    self._seen = {"image": {"3rd_view_camera": view}}
    return self._seen | {"agent": {"eef_pos": np.zeros(8)}}, {}

  def step(self, action):
    self._left -= 1
    seen = self._seen | {"agent": {"eef_pos": np.zeros(8)}}
    return seen, 0.0, self._trial == 1, not self._left, {}

  def close(self):
    pass


class Simpler(simpler.Simpler):
  def __init__(self, **given):
    super().__init__(**given)
    sys.modules["simpler_env"] = Thing(make=_Bridge)
    sys.modules["simpler_env.utils.env.observation_utils"] = Thing(
      get_image_from_maniskill2_obs_dict=lambda *_: np.full(
        (24, 32, 3), 99, "u1"
      )
    )


def _link(name, number):
  return Thing(get_name=lambda: name, entity=Thing(per_scene_id=number))


class _Twin:
  """Succeeds once it is given poses for both arms."""

  lens = Thing(get_picture=lambda _: _segmentation(1, 2, 3, 4))
  cameras = Thing(
    static_camera_list=[None, lens],
    static_camera_name=["front_camera", "head_camera"],
    left_camera=lens,
    right_camera=lens,
  )
  arms = Thing(get_links=lambda: [_link("fl_link1", 3), _link("fl_link7", 4)])
  robot = Thing(left_entity=arms, right_entity=arms, gripper_name=["fl_link7"])
  pot = Thing(actor=Thing(get_links=lambda: [_link("lid", 2)]))

  def setup_demo(self, **_):
    self.take_action_cnt, self.eval_success = 0, False

  def take_action(self, action, action_type):
    self.take_action_cnt += 1
    self.eval_success = (len(action), action_type) == (16, "ee")

  def get_obs(self):
    view = {"rgb": np.full((24, 32, 3), 99, np.uint8)}
    sides, pose = ("left", "right"), [0, 0, 0, 1, 0, 0, 0]
    return {
      "observation": {f"{it}_camera": view for it in ("head", *sides)},
      "joint_action": {"vector": np.zeros(14)},
      "endpose": {f"{it}_endpose": pose for it in sides}
      | {f"{it}_gripper": 1.0 for it in sides},
    }

  def set_instruction(self, instruction):
    pass

  def close_env(self, clear_cache):
    pass


class RoboTwin(robotwin.RoboTwin):
  def _init_robotwin(self):
    self._args, self._env_class = {"clear_cache_freq": 5}, _Twin
    self.skip_expert_check = True

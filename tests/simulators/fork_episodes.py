"""Plays a few steps of some tasks with LIBERO-Plus's or LIBERO-PRO's own code.

Usage: fork_episodes.py JOB.json. It knows nothing of us.
"""

import json
import pathlib
import sys

from libero.libero import benchmark
from libero.libero import get_libero_path
from libero.libero.envs import env_wrapper
import numpy as np
from PIL import Image

NOISES = ("motion_blur", "gaussian_blur", "zoom_blur", "fog", "glass_blur")


def play(suite, number, actions, seed):
  task = suite.get_task(number)
  folder = pathlib.Path(get_libero_path("bddl_files"), task.problem_folder)
  env = env_wrapper.OffScreenRenderEnv(
    bddl_file_name=str(folder / task.bddl_file),
    camera_heights=256,
    camera_widths=256,
  )
  env.seed(seed)
  env.reset()
  env.set_init_state(suite.get_task_init_states(number)[0])
  for _ in range(10):
    seen = env.step([0.0] * 6 + [-1.0])[0]
  camera = env.sim.model.camera_name2id("agentview")
  found = {
    "name": task.name,
    "prompt": task.language,
    "language": env.language_instruction,
    "qpos": env.sim.data.qpos.copy(),
    "camera_pos": env.sim.model.cam_pos[camera].copy(),
    "camera_quat": env.sim.model.cam_quat[camera].copy(),
    "images": [seen["agentview_image"], seen["robot0_eye_in_hand_image"]],
  }
  for action in actions:
    env.step(action)
  found["later_qpos"] = env.sim.data.qpos.copy()
  env.close()
  return found


def corrupt(image, number):
  np.random.seed(number)
  kind, level = divmod(number - 1, 10)
  function = getattr(env_wrapper, NOISES[kind])
  return np.uint8(function(Image.fromarray(image), severity=level + 1))


def main(job):
  folder = pathlib.Path(job["output"])
  for name, number in job["tasks"]:
    suite = benchmark.get_benchmark_dict()[name]()
    found = play(suite, number, job["actions"], job["seed"])
    np.savez(folder / f"{name}-{number}.npz", **found)
  image = found["images"][0]
  noisy = {str(number): corrupt(image, number) for number in job["noises"]}
  np.savez(folder / "noises.npz", plain=image, **noisy)


if __name__ == "__main__":
  main(json.loads(pathlib.Path(sys.argv[1]).read_text()))

"""Runs the original LIBERO. A script for that package's own environment.

It is never imported: the original needs MuJoCo 3.2.3 and NumPy 1, which cannot
share a process with ours. Usage: `python worker.py JOB.json`.
"""

import collections
import importlib.metadata
import json
import pathlib
import sys
import time
from typing import Any

from libero.libero.envs import env_wrapper
import numpy as np

_WARM_UP_STEPS = 10
_IDLE_ACTION = [0.0] * 6 + [-1.0]


def _build(job: dict[str, Any], *, cameras: bool) -> Any:
  env = env_wrapper.ControlEnv(
    bddl_file_name=job["bddl"],
    use_camera_obs=cameras,
    has_offscreen_renderer=cameras,
    camera_heights=256,
    camera_widths=256,
  )
  env.seed(job["env_seed"])
  return env


def _warm_up(env: Any, init_state: np.ndarray) -> dict[str, np.ndarray]:
  """Starts the next episode as openpi and OpenVLA do, and describes it."""
  # A full reset, slow as it is: each one also changes the later random draws.
  env.reset()
  env.set_init_state(init_state)
  sim, robot = env.sim, env.robots[0]
  before_substep: collections.deque[np.ndarray] = collections.deque(maxlen=2)
  substep = sim.step

  def remembering_substep() -> None:
    before_substep.append(sim.data.qpos.copy())
    substep()

  sim.step = remembering_substep
  for _ in range(_WARM_UP_STEPS):
    observation = env.step(_IDLE_ACTION)[0]
  del sim.step
  bodies = [env.env.obj_body_id[name] for name in env.env.fixtures_dict]
  return {
    "qpos": sim.data.qpos.copy(),
    "qvel": sim.data.qvel.copy(),
    "seen_qpos": before_substep[0],
    "seen_fingers": observation["robot0_gripper_qpos"].copy(),
    "fixture_pos": sim.model.body_pos[bodies].copy(),
    "fixture_quat": sim.model.body_quat[bodies].copy(),
    "gripper": robot.gripper.current_action.copy(),
    "goal_rotation": robot.controller.goal_ori.copy(),
  }


def _settle(job: dict[str, Any]) -> None:
  env = _build(job, cameras=False)
  starts = [_warm_up(env, row) for row in np.load(job["init_states"])]
  arrays: dict[str, Any] = {
    name: np.stack([start[name] for start in starts]) for name in starts[0]
  }
  for package in ("mujoco", "robosuite"):
    arrays[f"{package}_version"] = importlib.metadata.version(package)
  np.savez(job["output"], **arrays)


def _time_steps(job: dict[str, Any]) -> None:
  env = _build(job, cameras=job["cameras"])
  _warm_up(env, np.load(job["init_states"])[0])
  actions = np.load(job["actions"])
  env.step(actions[0].tolist())  # Numba compiles the rotation code here.
  started = time.process_time()
  for action in actions[1:]:
    env.step(action.tolist())
  seconds = (time.process_time() - started) / (len(actions) - 1)
  pathlib.Path(job["output"]).write_text(json.dumps(seconds))
  env.close()


if __name__ == "__main__":
  _job = json.loads(pathlib.Path(sys.argv[1]).read_text())
  {"settle": _settle, "time_steps": _time_steps}[_job["kind"]](_job)

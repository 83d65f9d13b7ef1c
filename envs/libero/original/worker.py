"""Runs the original LIBERO. A script for that package's own environment.

It is never imported: the original needs MuJoCo 3.2.3 and NumPy 1, which cannot
share a process with ours. Usage: `python worker.py JOB.json`.
"""

import collections
import functools
import importlib.metadata
import json
import pathlib
import sys
import time
from typing import Any
from unittest import mock

import numpy as np
from robosuite.utils import transform_utils  # noqa: TID251

_WARM_UP_STEPS = 10
_IDLE_ACTION = [0.0] * 6 + [-1.0]
_START_TOLERANCE = 1e-4  # In metres and radians.
_CAMERAS = {
  "observation/image": "agentview_image",
  "observation/wrist_image": "robot0_eye_in_hand_image",
}
# LIBERO-Plus imports these for its sensor noise, which no job here needs.
_NOISE_MODULES = ("wand.api", "wand.image", "skimage.filters")


def _build(job: dict[str, Any], *, cameras: bool) -> Any:
  sys.modules.update({name: mock.MagicMock() for name in _NOISE_MODULES})
  from libero.libero.envs import env_wrapper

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


class _Cameras:
  """Renders only while `wanted`, which saves most of an episode's time.

  Disabling the observables instead would move the instant that they sample.
  """

  def __init__(self, env: Any):
    self.wanted = True
    for name in _CAMERAS.values():
      observable = env.env._observables[name]
      observable._sensor = self._sparing(observable._sensor)

  def _sparing(self, render: Any) -> Any:
    @functools.wraps(render)
    def sensor(cache: dict[str, Any]) -> np.ndarray:
      return render(cache) if self.wanted else np.zeros((256, 256, 3), np.uint8)

    return sensor


def _roll_out(job: dict[str, Any]) -> None:
  from openpi_client import websocket_client_policy

  client = websocket_client_policy.WebsocketClientPolicy(
    "127.0.0.1", job["port"]
  )
  env = _build(job, cameras=True)
  # A full reset would load every texture again. `_start` checks the result.
  env.env.hard_reset = False
  cameras = _Cameras(env)
  episodes = []
  for trial, init_state in enumerate(np.load(job["init_states"])):
    observation = _start(env, cameras, init_state, job["starts"][trial])
    episodes.append(_episode(env, cameras, client, observation, job, trial))
  pathlib.Path(job["output"]).write_text(json.dumps(episodes))
  env.close()


def _start(
  env: Any, cameras: _Cameras, init_state: np.ndarray, start: dict[str, Any]
) -> dict[str, np.ndarray]:
  """Warms up with a trial's fixtures, and returns the first observation."""
  cameras.wanted = False
  env.reset()
  for name, pos, quat in zip(
    env.env.fixtures_dict,
    start["fixture_pos"],
    start["fixture_quat"],
    strict=True,
  ):
    env.sim.model.body_pos[env.env.obj_body_id[name]] = pos
    env.sim.model.body_quat[env.env.obj_body_id[name]] = quat
  env.set_init_state(init_state)
  for step in range(_WARM_UP_STEPS):
    cameras.wanted = step == _WARM_UP_STEPS - 1
    observation = env.step(_IDLE_ACTION)[0]
  distance = np.abs(env.sim.data.qpos - start["qpos"]).max()
  if distance > _START_TOLERANCE:
    sys.exit(
      f"its warm-up ended {distance:.2g} from our start. Record the starts "
      "with `vlatrace settle`."
    )
  return observation


def _episode(
  env: Any,
  cameras: _Cameras,
  client: Any,
  observation: dict[str, np.ndarray],
  job: dict[str, Any],
  trial: int,
) -> dict[str, Any]:
  """Runs the loop of openpi's evaluation. The server resizes the images."""
  replan_steps = client.get_server_metadata()["replan_steps"]
  hands, chunks = [], []
  for step in range(job["max_steps"]):
    if step % replan_steps == 0:
      request: dict[str, Any] = {
        key: np.ascontiguousarray(observation[name][::-1, ::-1])
        for key, name in _CAMERAS.items()
      }
      request["observation/state"] = np.concatenate(
        [
          observation["robot0_eef_pos"],
          transform_utils.quat2axisangle(observation["robot0_eef_quat"]),
          observation["robot0_gripper_qpos"],
        ]
      )
      request |= {"prompt": job["prompt"], "task": job["task"], "trial": trial}
      chunks.append(client.infer(request)["actions"].tolist())
      hands.append(observation["robot0_eef_pos"].tolist())
    cameras.wanted = (step + 1) % replan_steps == 0
    observation, _, success, _ = env.step(chunks[-1][step % replan_steps])
    if success:
      break
  return {
    "success": bool(success),
    "steps": step + 1,
    "first_chunk": chunks[0],
    "hands": hands,
  }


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
  _KINDS = {"settle": _settle, "roll_out": _roll_out, "time_steps": _time_steps}
  _KINDS[_job["kind"]](_job)

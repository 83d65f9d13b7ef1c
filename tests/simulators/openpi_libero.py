"""Plays the original LIBERO through openpi's client, as its example does.

Usage: python openpi_libero.py PORT KEY BDDL PROMPT INIT_STATES STEPS OUTPUT
"""

import sys

from libero.libero.envs import env_wrapper
import numpy as np
from openpi_client import image_tools
from openpi_client import websocket_client_policy
from robosuite.utils import transform_utils

CAMERAS = {"image": "agentview", "wrist_image": "robot0_eye_in_hand"}


def main(port, key, bddl, prompt, init_states, steps, output):
  policy = websocket_client_policy.WebsocketClientPolicy(
    "127.0.0.1", int(port), api_key=key
  )
  world = env_wrapper.OffScreenRenderEnv(
    bddl_file_name=bddl, camera_heights=256, camera_widths=256
  )
  world.seed(7)
  asked = []
  for row in np.load(init_states):
    world.reset()
    world.set_init_state(row)
    for _ in range(10):
      seen = world.step([0.0] * 6 + [-1.0])[0]
    for step in range(int(steps)):
      if step % 5 == 0:
        raw = np.stack([seen[f"{it}_image"] for it in CAMERAS.values()])
        turn = transform_utils.quat2axisangle(seen["robot0_eef_quat"])
        state = np.r_[seen["robot0_eef_pos"], turn, seen["robot0_gripper_qpos"]]
        turned = image_tools.resize_with_pad(raw[:, ::-1, ::-1], 224, 224)
        request = {
          f"observation/{it}": turned[i] for i, it in enumerate(CAMERAS)
        }
        request |= {"observation/state": state, "prompt": prompt}
        chunk = policy.infer(request)["actions"]
        asked.append({"raw": raw, "state": state, "chunk": chunk})
      seen, _, done, _ = world.step(chunk[step % 5].tolist())
      if done:
        break
  np.savez(output, **{k: np.stack([it[k] for it in asked]) for k in asked[0]})
  world.close()


if __name__ == "__main__":
  main(*sys.argv[1:])

"""Records a case of π0 from an Orbax step folder. Run it with openpi."""

import shutil

import cases
import numpy as np
from openpi.shared import download
from openpi.training import config as config_lib
import record_pi05

# For each robot, its cameras as vlatrace names them, and its state's width.
ROBOTS = {
  "libero": (("main", "wrist"), 8),
  "aloha": (("cam_high", "cam_left_wrist", "cam_right_wrist"), 14),
  "droid": (("exterior_image_1_left", "wrist_image_left"), 8),
}
OBSERVATION = "An .npz of `state`, and of `image.CAMERA` for each camera."
PROBED_TOKENS = 48


def made_up(cameras, width):
  rng = np.random.default_rng(0)
  blocks = rng.integers(0, 256, (len(cameras), 7, 7, 3), np.uint8)
  images = blocks.repeat(32, axis=1).repeat(32, axis=2)
  named = {f"image.{name}": images[row] for row, name in enumerate(cameras)}
  return {**named, "state": rng.uniform(0.1, 0.9, width)}


def as_openpi_takes_it(robot, images, state):
  state = state.copy()  # ALOHA's transforms write to it.
  if robot == "aloha":
    channels_first = {name: images[name].transpose(2, 0, 1) for name in images}
    return {"images": channels_first, "state": state}
  if robot == "droid":
    named = {
      **images,
      "joint_position": state[:7],
      "gripper_position": state[7:],
    }
  else:
    named = {
      "image": images["main"],
      "wrist_image": images["wrist"],
      "state": state,
    }
  return {f"observation/{name}": value for name, value in named.items()}


def main():
  parser = cases.parser(__doc__, OBSERVATION)
  parser.add_argument("--openpi_config", required=True)
  flags = parser.parse_args()
  robot = next((name for name in ROBOTS if name in flags.openpi_config), None)
  if robot is None:
    raise SystemExit(f"--openpi_config must be for one of {', '.join(ROBOTS)}.")
  home = cases.folder(flags, "pi0_openpi")
  config = config_lib.get_config(flags.openpi_config)
  policy = record_pi05.load(config, flags.checkpoint)
  tokenizer = download.maybe_download(
    record_pi05.TOKENIZER, gs={"token": "anon"}
  )
  shutil.copyfile(tokenizer, home / "tokenizer.model")

  cameras, width = ROBOTS[robot]
  given = (
    dict(np.load(flags.observation))
    if flags.observation
    else made_up(cameras, width)
  )
  images = {camera: given[f"image.{camera}"] for camera in cameras}
  shape = (config.model.action_horizon, config.model.action_dim)
  noise = np.random.default_rng(0).standard_normal(shape, np.float32)

  def run(blocked=None):
    observation = as_openpi_takes_it(robot, images, given["state"])
    observation["prompt"] = flags.prompt
    return record_pi05.watch(policy, observation, noise, blocked)

  results, seen = run()
  prefix_mask, suffix_mask = seen["mask"][:2]
  real, size = np.flatnonzero(prefix_mask[0]), suffix_mask.shape[1]
  image, text = np.split(real, [256 * len(cameras)])
  state, action = np.split(np.arange(len(prefix_mask), size), [1])
  probed = np.linspace(0, len(real) - 1, PROBED_TOKENS).round().astype(int)
  fields = {
    **given,
    "openpi_config": flags.openpi_config,
    "instruction": flags.prompt,
    "noise": noise,
    "probed": probed,
    "prefix_states": np.stack(seen["prefix"])[1:, real[probed]],
    "actions": results["actions"],
  }
  for label, pairs in {
    "gen_no_image": [(action, image)],
    "gen_no_text": [(action, text)],
    "prefill": [(text, image), (image, text)],
    "action:proprio": [(action, state)],
    "gen_no_image+proprio:image": [(action, image), (state, image)],
  }.items():
    fields[f"ko.{label}.actions"] = run(cases.edges(size, *pairs))[0]["actions"]
  cases.write(home, fields, flags)


if __name__ == "__main__":
  main()

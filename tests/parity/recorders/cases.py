"""What the recorders share: their flags, an observation and the case's folder.

The recorders run in the originals' environments, so they import nothing of
vlatrace and keep to Python 3.10.
"""

import argparse
import itertools
import pathlib

import numpy as np

_LIBERO_OBSERVATION = (
  "An .npz of `images_raw`, uint8[2, 256, 256, 3] as LIBERO gives them, and "
  "`state`, its eight values."
)


def parser(description, observation=_LIBERO_OBSERVATION):
  flags = argparse.ArgumentParser(description=description)
  flags.add_argument("--checkpoint", required=True, help="A local folder.")
  flags.add_argument(
    "--output_dir", required=True, help="What VLATRACE_REFERENCE will name."
  )
  flags.add_argument(
    "--prompt", default="pick up the black bowl and place it on the plate"
  )
  flags.add_argument(
    "--observation", help=f"{observation} By default they are made up."
  )
  flags.add_argument(
    "--random_weights",
    action="store_true",
    help="Holds states to absolute tolerances, as befits small random ones.",
  )
  return flags


def observation(flags):
  """Returns the main and wrist pictures, not yet turned, and the state."""
  if flags.observation:
    with np.load(flags.observation) as stored:
      return stored["images_raw"], stored["state"]
  rng = np.random.default_rng(0)
  rows, columns = np.mgrid[:256, :256][..., None]
  down, across, phase = rng.uniform(0, 6, (3, 2, 1, 1, 3))
  waves = np.sin(rows * down / 100 + phase) * np.cos(columns * across / 100)
  state = np.array([-0.15, 0.02, 1.1, 3.1, 0.05, -0.1, 0.039, -0.039])
  return np.uint8(128 + 120 * waves), state


def folder(flags, family):
  """Returns the checkpoint's folder of cases, with a link to the checkpoint."""
  checkpoint = pathlib.Path(flags.checkpoint).expanduser().resolve()
  if not checkpoint.is_dir():
    raise SystemExit(
      f"--checkpoint={flags.checkpoint} is not a folder. Download it first."
    )
  models = pathlib.Path(flags.output_dir).expanduser() / "models"
  for number in itertools.count():
    link = models / f"{family}_{number}" / "checkpoint"
    if not link.is_symlink():
      link.parent.mkdir(parents=True, exist_ok=True)
      link.symlink_to(checkpoint)
    if link.resolve() == checkpoint:
      return link.parent


def probes(image, text):
  """Returns a few tokens whose states are stored whole."""
  ends = [0, 1, -2, -1]
  return np.concatenate([image[ends], text[ends]])


def means(hidden, image, text):
  """Returns the pooled fields of states `[layers + 1, tokens, width]`."""
  return {
    "hidden_image_mean": hidden[:, image].mean(1, dtype=np.float64),
    "hidden_text_mean": hidden[:, text].mean(1, dtype=np.float64),
  }


def edges(size, *pairs):
  """Returns the mask that removes each (queries, keys), `[size, size]`."""
  blocked = np.zeros((size, size), bool)
  for queries, keys in pairs:
    blocked[np.ix_(queries, keys)] = True
  return blocked


def knocked_out(name, depth, blocked, results):
  """Returns a knockout's fields, given the mask that every layer had."""
  fields = {**results, "blocked": np.stack([blocked] * depth)}
  return {f"ko.{name}.{key}": value for key, value in fields.items()}


def write(home, fields, flags):
  """Adds a case to a folder, and never replaces one."""
  names = sorted({key.split(".")[1] for key in fields if key[:3] == "ko."})
  for number in itertools.count():
    file = home / f"case_{number}.npz"
    if not file.exists():
      partial = home / "partial.npz"
      is_trained = not flags.random_weights
      np.savez_compressed(
        partial, ko_names=names, is_trained=is_trained, **fields
      )
      partial.rename(file)
      print(
        f"Wrote {file}. In vlatrace's environment, run:\n"
        f"  VLATRACE_REFERENCE={home.parent.parent} pytest tests/parity"
      )
      return

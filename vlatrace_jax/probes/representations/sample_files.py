"""Samples from a user's list, COCO's captions or LIBERO's demonstrations."""

from collections.abc import Callable, Mapping, Sequence
import contextlib
import functools
import logging
import operator
import os
import pathlib
import random
from typing import Any

import h5py
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.probes.representations import pictures
from vlatrace_jax.probes.representations import samples
from vlatrace_jax.system import lists

_TEMPLATES = {
  "instruction": samples.OF_INSTRUCTION,
  "text": samples.OF_CAPTION,
  "caption": samples.OF_CAPTION,
  "prompt": "{}",
}
# In the authors' manifests `task_name` is the data set's, so it is no group.
_GROUPS = ("group", "task_id", "task", "episode")
_COLUMNS: lists.Columns = {
  "image": (
    "image_path",
    "image_file",
    "file",
    "filename",
    "file_name",
    "path",
  ),
  "id": ("sample_id",),
  **dict.fromkeys([*_TEMPLATES, *_GROUPS], ()),
}
_HDF5 = (".hdf5", ".h5")
_FRAMES = "obs/agentview_rgb"


def read(
  path: pathlib.Path,
  choice: samples.Choice,
  image_dir: pathlib.Path | None,
  instruction_of: Callable[[str], str],
) -> list[samples.Sample]:
  """Reads any source, and checks every image that is chosen.

  Args:
    path: A list, COCO's captions, or a demonstration file or a folder of them.
    choice: Which samples.
    image_dir: What relative paths start from. By default the file's folder.
    instruction_of: Returns a LIBERO task's instruction, given its name.

  Returns:
    The samples.
  """
  if path.is_dir() or path.suffix.lower() in _HDF5:
    return _demonstrations(path, choice, instruction_of)
  if path.suffix.lower() == ".json":
    stored = None
    # It may hold JSON lines. If it is damaged, `read_list` says so.
    with contextlib.suppress(errors.UserError):
      stored = lists.json_of(path)
    if isinstance(stored, dict) and "annotations" in stored:
      return _coco(path, stored, choice, image_dir)
  rows = read_list(path, choice, image_dir)
  has_groups = any(row.group for row in rows)
  return samples.thinned(rows if has_groups else samples.grouped(rows), choice)


def _of_file(
  name: str, prompt: str, group: str, file: pathlib.Path
) -> samples.Sample:
  pixels = pictures.read(file)
  digest = samples.digest(str(pixels.shape).encode() + pixels.tobytes())
  return samples.Sample(
    name, prompt, group, digest, functools.partial(pictures.read, file)
  )


def read_list(
  file: pathlib.Path, choice: samples.Choice, folder: pathlib.Path | None
) -> list[samples.Sample]:
  """Returns every row of a list in order, with the prompts of `choice`."""
  rows = lists.read(file, _COLUMNS, [["image"], list(_TEMPLATES)])
  present = {name for row in rows for name in row.cells}
  kinds = [name for name in _TEMPLATES if name in present]
  if len(kinds) != 1:
    raise errors.UserError(
      f"{file} must give texts in one of the columns {', '.join(_TEMPLATES)}, "
      f"and has {' and '.join(kinds) or 'none'}."
    )
  (kind,) = kinds
  groupings = [name for name in _GROUPS if name in present]
  group = groupings[:1]  # One, or none.
  for name in groupings[1:]:
    logging.getLogger(__name__).warning(
      "The column %r of %s is not used: %r gives the groups.",
      name,
      file,
      group[0],
    )
  found = []
  places: dict[str, str] = {}
  for row in rows:
    for name in ["image", kind, *group, *present & {"id"}]:
      if not row.text(name):
        raise row.error(f"the {name} is missing. Fill it in.")
    image = str(row.cells["image"]).strip().replace("\\", "/")
    folder = folder or _start_of(image, file)
    try:
      sample = _of_file(
        row.text("id") or f"{image} {row.text(kind)}",
        choice.prompt(_TEMPLATES[kind], row.text(kind)),
        row.number_or_name(group[0]) if group else "",
        folder / pathlib.Path(image).expanduser(),
      )
    except errors.UserError as error:
      raise row.error(str(error)) from None
    if places.setdefault(sample.id, row.place) != row.place:
      raise row.error(
        f"the sample {sample.id!r} is at {places[sample.id]} too. Keep one."
      )
    found.append(sample)
  return found


def _start_of(image: str, file: pathlib.Path) -> pathlib.Path:
  """Returns the folder that a list's paths start from, given the first path.

  That is the list's own. But the authors' exporter starts them where it was
  run, so that they lead into the list's folder.

  Args:
    image: The first row's path.
    file: The list.
  """
  home = file.parent
  if (home / image).exists():
    return home
  for start in (pathlib.Path.cwd(), *home.parents):
    found = pathlib.Path(os.path.abspath(start / image))
    if found.is_relative_to(home) and found.exists():
      return start
  return home


def _coco(
  file: pathlib.Path,
  stored: Mapping[str, Any],
  choice: samples.Choice,
  folder: pathlib.Path | None,
) -> list[samples.Sample]:
  """Takes each chosen image once, with its first caption."""
  try:
    names = {str(image["id"]): image["file_name"] for image in stored["images"]}
    latest_first = sorted(
      stored["annotations"], key=lambda caption: -caption["id"]
    )
    captions = {
      str(caption["image_id"]): " ".join(caption["caption"].split())
      for caption in latest_first
    }
  except (KeyError, TypeError, AttributeError) as error:
    raise errors.UserError(
      f"{file} is not a COCO captions file ({error!r}). Name one such as "
      "annotations/captions_val2017.json."
    ) from None
  # COCO's own layout: annotations/captions_val2017.json beside val2017/.
  folder = folder or file.parent.parent / file.stem.rpartition("_")[2]
  chosen = choice.shuffled(names.keys() & captions.keys())
  if not chosen:
    raise errors.UserError(f"{file} has no image with a caption.")
  return samples.grouped(
    [
      _of_file(
        f"coco/{image_id}",
        choice.prompt(samples.OF_CAPTION, captions[image_id]),
        "",
        folder / names[image_id],
      )
      for image_id in chosen[: choice.count or samples.USUAL_COUNT]
    ]
  )


def _demonstrations(
  path: pathlib.Path,
  choice: samples.Choice,
  instruction_of: Callable[[str], str],
) -> list[samples.Sample]:
  found = sorted(path.rglob("*")) if path.is_dir() else [path]
  tasks = {
    file.relative_to(path if path.is_dir() else path.parent).as_posix(): file
    for file in found
    if file.suffix.lower() in _HDF5 and not file.name.startswith(".")
  }
  if not tasks:
    raise errors.UserError(
      f"{errors.option('samples')}={path} is a folder without LIBERO's .hdf5 "
      "files. For images, name a CSV or JSONL list of them and their texts."
    )
  groups, count = choice.across(list(tasks))
  chosen: list[samples.Sample] = []
  for group in groups:
    file = tasks[group]
    text = instruction_of(file.stem.removesuffix("_demo"))
    chosen += [
      samples.Sample(
        f"{group}/{demo}/{step}",
        choice.prompt(samples.OF_INSTRUCTION, text),
        # One task's frames are most alike within an episode.
        group if len(tasks) > 1 else demo,
        samples.digest(frame.tobytes()),
        frame.copy,
      )
      for demo, step, frame in _frames(file, choice, count)
    ]
  return chosen


def _frames(
  file: pathlib.Path, choice: samples.Choice, count: int
) -> Sequence[tuple[str, int, np.ndarray]]:
  """Takes a random frame of each episode in turn, turned as for a policy."""
  try:
    with h5py.File(file) as stored:
      data, turns = stored["data"], []
      for demo in choice.shuffled(data):
        steps = list(range(len(data[demo][_FRAMES])))
        random.Random(f"{choice.seed} {file.name} {demo}").shuffle(steps)
        turns += [(turn, demo, step) for turn, step in enumerate(steps[:count])]
      turns.sort(key=operator.itemgetter(0))
      # OpenGL's frames are bottom-up; OpenCV's have had the vertical flip.
      upright = data.attrs.get("macros_image_convention") == "opencv"
      frames = [
        (demo, step, data[demo][_FRAMES][step][:: 1 if upright else -1, ::-1])
        for _, demo, step in turns[:count]
      ]
      formats = {(image.dtype.name, *image.shape[2:]) for *_, image in frames}
      if formats != {("uint8", 3)}:
        raise ValueError("it has no RGB frames")
      return frames
  except (OSError, KeyError, ValueError, TypeError, IndexError) as error:
    raise errors.UserError(
      f"{file} is not a LIBERO demonstration file with data/DEMO/{_FRAMES} "
      f"({error}). Download it again."
    ) from None

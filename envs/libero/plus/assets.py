"""Which files LIBERO-Plus's further rooms and objects are made of.

Only its Python source says so. That is read as text, and never run.
"""

from collections.abc import Iterator
import dataclasses
import functools
import pathlib
import re

from vlatrace_jax.envs.libero import arenas
from vlatrace_jax.system import lists


@functools.cache
def rooms(folder: pathlib.Path) -> dict[str, arenas.Arena]:
  """Returns the arena of each problem with other lights or textures."""
  styles_file = folder / "envs/arenas/style.py"
  if not styles_file.is_file():
    return {}
  floors, _, walls = lists.text_of(styles_file).partition("\nWALL_STYLE")
  floor_files, wall_files = _entries(floors), _entries(walls)
  found = {}
  for file in sorted(folder.glob("envs/problems/libero_*.py")):
    for name, parent, body in _classes(file):
      entries = _entries(body)
      floor = floor_files.get(entries.get("floor_style", ""))
      wall = wall_files.get(entries.get("wall_style", ""))
      usual = arenas.BY_PROBLEM.get(parent.lower())
      if usual and floor and wall and "scene_xml" in entries:
        found[name.lower()] = dataclasses.replace(
          usual,
          file=str(folder / "assets" / entries["scene_xml"]),
          floor_texture=floor,
          wall_texture=wall,
        )
  return found


@functools.cache
def objects(folder: pathlib.Path) -> dict[str, pathlib.Path]:
  """Returns the model file of each category of added objects."""
  file, found = folder / "envs/objects/custom_objects.py", {}
  for name, _, body in _classes(file) if file.is_file() else ():
    if match := re.search(r'"(assets/[^"]+\.xml)"', body):
      # As LIBERO registers a class: AlarmClock_1 is alarm_clock__1.
      category = re.sub(r"(?<!^)([A-Z0-9])", r"_\1", name).lower()
      found[category] = folder / match[1]
  return found


def _classes(file: pathlib.Path) -> Iterator[tuple[str, str, str]]:
  """Yields each class's name, its parent's, and its text without comments."""
  text = re.sub(r"#.*", "", lists.text_of(file))
  for body in re.split(r"^class ", text, flags=re.MULTILINE)[1:]:
    if match := re.match(r"(\w+)\((\w+)\)", body):
      yield match[1], match[2], body


def _entries(text: str) -> dict[str, str]:
  """Returns the entries of dicts whose keys and values are plain strings."""
  return dict(re.findall(r'"([^"\n]+)":\s*"([^"\n]+)"', text))

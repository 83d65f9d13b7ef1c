"""What a dataset's `meta/` folder says of its robot, episodes and tasks."""

from collections.abc import Iterator, Mapping, Sequence
import contextlib
import dataclasses
import json
import logging
import math
from typing import Any, NamedTuple

import pandas
import pyarrow
from pyarrow import parquet

from vlatrace_jax import errors
from vlatrace_jax.datasets import location as location_lib

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_CAMERA_PREFIX = "observation.images."
# The second of each is the name in openpi's datasets.
_STATE_KEYS = ("observation.state", "state")
_ACTION_KEYS = ("action", "actions")

_log = logging.getLogger(__name__)


class Camera(NamedTuple):
  """A feature that holds colour images.

  Attributes:
    key: The feature's name, such as `observation.images.front`.
    is_video: Whether its images are in videos, and not in the rows.
  """

  key: str
  is_video: bool


class Vector(NamedTuple):
  """The feature that holds the state, or the action.

  Attributes:
    key: The feature's name.
    names: The name of each of its values.
  """

  key: str
  names: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Metadata:
  """A dataset without its frames.

  Attributes:
    location: Where it is.
    info: The content of `meta/info.json`.
    fps: Frames a second.
    cameras: By their names, without `observation.images.`.
    state: None if it has none.
    action: Likewise.
    episodes: A row for each, by its number and in order, with its `length`. In
      v3.0, further columns say which files hold it.
    tasks: Each instruction, by its `task_index`.
  """

  location: location_lib.Location
  info: Mapping[str, Any]
  fps: float
  cameras: Mapping[str, Camera]
  state: Vector | None
  action: Vector | None
  episodes: pandas.DataFrame
  tasks: Mapping[int, str]

  def rows_file(self, episode: int) -> str:
    """Returns the name of the Parquet file that holds an episode."""
    return self._file_name("data_path", episode, columns="data")

  def video_file(self, episode: int, key: str) -> tuple[str, float]:
    """Returns the name of a camera's video, and the episode's start in it."""
    name = self._file_name("video_path", episode, f"videos/{key}", key)
    if not _shares_files(self.info):
      return name, 0.0
    with reading(self.location, "meta/episodes"):
      start = self.episodes.at[episode, f"videos/{key}/from_timestamp"]
    return name, float(start)

  def _file_name(
    self, template: str, episode: int, columns: str, video_key: str = ""
  ) -> str:
    fields: dict[str, Any] = {"video_key": video_key}
    if _shares_files(self.info):
      with reading(self.location, "meta/episodes"):
        for name in ("chunk_index", "file_index"):
          fields[name] = int(self.episodes.at[episode, f"{columns}/{name}"])
    with reading(self.location, f"{template} of {location_lib.INFO}"):
      if not _shares_files(self.info):
        fields["episode_index"] = episode
        fields["episode_chunk"] = episode // self.info["chunks_size"]
      return str(self.info[template]).format(**fields)


@contextlib.contextmanager
def reading(location: location_lib.Location, what: str) -> Iterator[None]:
  """Turns the errors of a file that breaks the format into a `UserError`."""
  fix = "Copy or download it again, or write it again with lerobot."
  try:
    yield
  except errors.UserError:
    raise
  except KeyError as error:
    raise location.error(f"{what} lacks {error}. {fix}") from None
  except (ValueError, TypeError, OSError, pyarrow.ArrowException) as error:
    raise location.error(f"{what} is damaged ({error}). {fix}") from None


def read(location: location_lib.Location) -> Metadata:
  """Reads and checks a dataset's metadata."""
  with reading(location, location_lib.INFO):
    info = json.loads(location.file(location_lib.INFO).read_bytes())
    if (version := info["codebase_version"]) not in _VERSIONS:
      raise location.error(
        f"the format is {version}, and we read {', '.join(_VERSIONS)}. Convert "
        "it with lerobot's scripts."
      )
    features, fps = dict(info["features"]), float(info["fps"])
    if not 0 < fps < math.inf:
      raise ValueError(f"its fps is {fps}")
    cameras = _cameras(features)
    state = _vector(features, _STATE_KEYS)
    action = _vector(features, _ACTION_KEYS)
  if not cameras:
    raise location.error("no feature holds colour images. A policy needs them.")
  read_episodes, read_tasks = _v2_episodes, _v2_tasks
  if _shares_files(info):
    read_episodes, read_tasks = _v3_episodes, _v3_tasks
  with reading(location, "the list of episodes in meta/"):
    episodes = _check_episodes(read_episodes(location), info, location)
  with reading(location, "the list of tasks in meta/"):
    tasks = read_tasks(location)
  return Metadata(
    location=location,
    info=info,
    fps=fps,
    cameras=cameras,
    state=state,
    action=action,
    episodes=episodes,
    tasks=tasks,
  )


def _shares_files(info: Mapping[str, Any]) -> bool:
  """Returns whether a file holds many episodes, as it does from v3.0 on."""
  return info["codebase_version"] == "v3.0"


def _cameras(features: Mapping[str, Any]) -> dict[str, Camera]:
  cameras = {}
  for key, feature in features.items():
    if feature["dtype"] in ("image", "video"):
      details = feature.get("info") or feature.get("video_info") or {}
      if (
        details.get("is_depth_map")
        or details.get("video.is_depth_map")
        or 3 not in feature["shape"]
      ):
        _log.warning("%s is left out, since it holds no colour images.", key)
      else:
        name = key.removeprefix(_CAMERA_PREFIX)
        cameras[name] = Camera(key, is_video=feature["dtype"] == "video")
  return cameras


def _vector(features: Mapping[str, Any], keys: Sequence[str]) -> Vector | None:
  key = next((key for key in keys if key in features), None)
  if key is None:
    return None
  width, names = math.prod(features[key]["shape"]), features[key].get("names")
  if isinstance(names, Mapping):  # Such as {"motors": [...]}.
    names = list(names.values())
  if names and all(isinstance(group, list) for group in names):
    names = [name for group in names for name in group]
  if not names or len(set(names)) != width or len(names) != width:
    # One name, such as ["state"], stands for the whole vector.
    if names and len(names) > 1:
      _log.warning(
        "%s has %d values and %d distinct names, so its values are numbered.",
        key,
        width,
        len(set(names)),
      )
    names = [f"value {number}" for number in range(width)]
  return Vector(key, tuple(map(str, names)))


def _json_lines(location: location_lib.Location, name: str) -> list[Any]:
  lines = location.file(name).read_bytes().splitlines()
  return [json.loads(line) for line in lines if line.strip()]


def _v2_episodes(location: location_lib.Location) -> pandas.DataFrame:
  rows = _json_lines(location, "meta/episodes.jsonl")
  return pandas.DataFrame(
    [(row["episode_index"], row["length"]) for row in rows],
    columns=["episode_index", "length"],
  )


def _v2_tasks(location: location_lib.Location) -> dict[int, str]:
  rows = _json_lines(location, "meta/tasks.jsonl")
  return {int(row["task_index"]): str(row["task"]) for row in rows}


def _v3_episodes(location: location_lib.Location) -> pandas.DataFrame:
  tables = []
  # The pattern leaves out the `._` files that macOS adds to archives.
  for found in sorted(location.folder.glob("meta/episodes/*/[!.]*.parquet")):
    file = location.file(found.relative_to(location.folder).as_posix())
    columns = [
      name
      for name in parquet.read_schema(file).names
      if name in ("episode_index", "length")
      or name.startswith(("data/", "videos/"))
    ]
    tables.append(pandas.read_parquet(file, columns=columns))
  if not tables:
    raise location.error(
      "meta/episodes/ holds no Parquet file. Copy the whole dataset again. If "
      "its recording was interrupted, lerobot never wrote that list."
    )
  return pandas.concat(tables)


def _v3_tasks(location: location_lib.Location) -> dict[int, str]:
  table = parquet.read_table(location.file("meta/tasks.parquet")).to_pydict()
  # The text is pandas's index, which older releases left unnamed.
  texts = table["task"] if "task" in table else table["__index_level_0__"]
  if not all(isinstance(text, str) for text in texts):
    raise ValueError("its tasks are not texts")
  return dict(zip(table["task_index"], texts, strict=True))


def _check_episodes(
  table: pandas.DataFrame,
  info: Mapping[str, Any],
  location: location_lib.Location,
) -> pandas.DataFrame:
  table = table.astype({"episode_index": int, "length": int})
  table = table.set_index("episode_index").sort_index()
  if table.index.has_duplicates:
    twice = table.index[table.index.duplicated()][0]
    raise ValueError(f"it lists episode {twice} twice")
  if (table["length"] < 0).any():
    raise ValueError("an episode has a negative length")
  if not table["length"].sum():
    raise location.error("there are no frames. Record an episode first.")
  if info.get("total_episodes", len(table)) != len(table):
    _log.warning(
      "%s counts %s episodes, and meta/ lists %d. Those are used.",
      location_lib.INFO,
      info["total_episodes"],
      len(table),
    )
  return table

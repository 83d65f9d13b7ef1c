"""A LeRobot dataset as a sequence of frames, which are read when asked for."""

from collections.abc import Iterable, Iterator, Sequence
import copy
import dataclasses
import functools
import itertools
from typing import overload

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import observations
from vlatrace_jax import robot as robot_lib
from vlatrace_jax.datasets import location as location_lib
from vlatrace_jax.datasets import metadata as metadata_lib
from vlatrace_jax.datasets import rows
from vlatrace_jax.datasets import video
from vlatrace_jax.system import files

_FRAMES_AT_ONCE = 32
_DRAWS_AT_ONCE = 1024


class Dataset(Sequence[observations.Frame]):
  """All the frames of a recording, episode after episode.

  Attributes:
    address: Its folder, or its hub id with the commit.
    robot: The names of its cameras, and of its state's and actions' values.
    instructions: Its distinct tasks.
  """

  def __init__(self, source: files.PathLike, *, option: str = "source"):
    """Reads the metadata alone.

    Args:
      source: A folder, or a hub id.
      option: What the user calls `source`, for messages.
    """
    self._location = location_lib.find(source, option)
    self._metadata = metadata = metadata_lib.read(self._location)
    self.address = self._location.address
    self.robot = robot_lib.Robot(
      cameras=tuple(metadata.cameras),
      state=metadata.state.names if metadata.state else (),
      actions=metadata.action.names if metadata.action else (),
    )
    self.instructions = tuple(dict.fromkeys(metadata.tasks.values()))
    self._ends = metadata.episodes["length"].to_numpy().cumsum()
    self._rows = functools.lru_cache(maxsize=4)(self._read_rows)

  def __repr__(self) -> str:
    return (
      f"<Dataset {self.address!r}: {len(self)} frames in {len(self._ends)} "
      f"episodes, cameras {' and '.join(self.robot.cameras)}>"
    )

  def __len__(self) -> int:
    return int(self._ends[-1])

  @overload
  def __getitem__(self, index: int) -> observations.Frame: ...

  @overload
  def __getitem__(self, index: slice) -> list[observations.Frame]: ...

  def __getitem__(
    self, index: int | slice
  ) -> observations.Frame | list[observations.Frame]:
    chosen = range(len(self))[index]
    if isinstance(chosen, range):
      return self.read(chosen)
    return self.read([chosen])[0]

  def __iter__(self) -> Iterator[observations.Frame]:
    for first in range(0, len(self), _FRAMES_AT_ONCE):
      yield from self[first : first + _FRAMES_AT_ONCE]

  def with_cameras(self, cameras: Sequence[str]) -> "Dataset":
    """Returns the same dataset, of which only some cameras are read."""
    for camera in cameras:
      if camera not in self._metadata.cameras:
        known = self._metadata.cameras
        raise errors.unknown("camera of the dataset", camera, known)
    other = copy.copy(self)
    other.robot = dataclasses.replace(self.robot, cameras=tuple(cameras))
    return other

  def choose(self, count: int, seed: int) -> list[int]:
    """Draws distinct indices. Those of a smaller count come first."""
    errors.check_count("For this dataset, count", count, most=len(self))
    rng, chosen = np.random.default_rng(seed), dict[int, None]()
    # A permutation would take time and memory in proportion to the dataset.
    while len(chosen) < count:
      drawn = rng.integers(len(self), size=_DRAWS_AT_ONCE)
      chosen |= dict.fromkeys(drawn.tolist())
    return list(chosen)[:count]

  def place(self, index: int) -> tuple[int, int]:
    """Returns the episode and the step of a frame."""
    row = int(np.searchsorted(self._ends, index, side="right"))
    first = self._ends[row - 1] if row else 0
    return int(self._metadata.episodes.index[row]), int(index - first)

  def read(self, indices: Iterable[int]) -> list[observations.Frame]:
    """Returns some frames. Consecutive ones are decoded together."""
    places = [self.place(index) for index in indices]
    frames = {}
    # Along a run of consecutive steps, a step less its rank is constant.
    for (episode, _), run in itertools.groupby(
      enumerate(sorted(set(places))),
      key=lambda ranked: (ranked[1][0], ranked[1][1] - ranked[0]),
    ):
      steps = [step for _, (_, step) in run]
      for frame in self._read_run(episode, steps):
        frames[episode, frame.step] = frame
    return [frames[place] for place in places]

  def actions_from(self, index: int, count: int) -> np.ndarray:
    """Returns the next recorded actions, with NaN past the episode's end."""
    assert self._metadata.action is not None
    episode, step = self.place(index)
    recorded = self._rows(episode)[self._metadata.action.key][step:][:count]
    missing = count - len(recorded)
    return np.pad(recorded, [(0, missing), (0, 0)], constant_values=np.nan)

  def _read_run(
    self, episode: int, steps: Sequence[int]
  ) -> Iterator[observations.Frame]:
    metadata, columns = self._metadata, self._rows(episode)
    images = {
      camera: self._images(metadata.cameras[camera], episode, steps)
      for camera in self.robot.cameras
    }
    for number, step in enumerate(steps):
      task = int(columns["task_index"][step])
      if task not in metadata.tasks:
        raise self._location.error(
          f"episode {episode} has the task_index {task}, which the list of "
          "tasks in meta/ lacks. Add its instruction there."
        )
      state, action = (
        columns[vector.key][step].copy() if vector else None
        for vector in (metadata.state, metadata.action)
      )
      yield observations.Frame(
        metadata.tasks[task],
        images={camera: images[camera][number] for camera in images},
        state=state,
        episode=episode,
        step=step,
        action=action,
      )

  def _read_rows(self, episode: int) -> dict[str, np.ndarray]:
    metadata = self._metadata
    vectors = [vector for vector in (metadata.state, metadata.action) if vector]
    name = metadata.rows_file(episode)
    length = int(metadata.episodes.at[episode, "length"])
    with metadata_lib.reading(self._location, name):
      columns = rows.numbers(
        self._location.file(name),
        episode,
        ["timestamp", "task_index", *(vector.key for vector in vectors)],
      )
      if not np.array_equal(columns["frame_index"], np.arange(length)):
        raise ValueError(
          f"meta/ gives episode {episode} the frames 0 to {length - 1}, which "
          f"its {len(columns['frame_index'])} rows here are not"
        )
      for key, names in vectors:
        columns[key] = columns[key].astype(np.float32).reshape(length, -1)
        if columns[key].shape[1] != len(names):
          raise ValueError(
            f"{key} has {columns[key].shape[1]} values here, and {len(names)} "
            f"in {location_lib.INFO}"
          )
    return columns

  def _images(
    self, camera: metadata_lib.Camera, episode: int, steps: Sequence[int]
  ) -> list[np.ndarray]:
    metadata = self._metadata
    if not camera.is_video:
      name = metadata.rows_file(episode)
      with metadata_lib.reading(self._location, name):
        file = self._location.file(name)
        return rows.images(file, episode, steps, camera.key)
    name, start = metadata.video_file(episode, camera.key)
    times = start + self._rows(episode)["timestamp"][steps].astype(float)
    periods = (times - times[0]) * metadata.fps
    is_regular = np.allclose(periods, np.arange(len(steps)), rtol=0, atol=0.25)
    with metadata_lib.reading(self._location, name):
      decode = functools.partial(
        video.read, self._location.file(name), fps=metadata.fps
      )
      if is_regular:
        return decode(first_time=times[0], count=len(steps))
      return [decode(first_time=time, count=1)[0] for time in times]

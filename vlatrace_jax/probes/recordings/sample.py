"""The frames of a dataset that every condition is run on."""

from collections.abc import Mapping, Sequence
import dataclasses
import hashlib

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.datasets import dataset as dataset_lib
from vlatrace_jax.system import files
from vlatrace_jax.system import host

_USUAL_COUNT = 64


@dataclasses.dataclass(frozen=True)
class Source:
  """The flags that choose a dataset's frames.

  Attributes:
    data: A LeRobot dataset's folder or hub id.
    cameras: Its camera for each of the policy's. By default they go by name.
    count: How many frames.
  """

  data: files.PathLike
  cameras: Sequence[str] | None = None
  count: int | None = None

  def __post_init__(self) -> None:
    if self.count is not None:
      errors.check_count("sample_count", self.count, least=4)


@dataclasses.dataclass(frozen=True)
class Sample:
  """Frames drawn evenly from a dataset, in a random order.

  Attributes:
    dataset: Where they are from.
    indices: Their places in it.
    frames: With their images under the policy's names for the cameras.
    cameras: The dataset's name for each of the policy's cameras.
    unread_cameras: Those of the dataset that the policy does not read.
  """

  dataset: dataset_lib.Dataset
  indices: Sequence[int]
  frames: Sequence[observations.Frame]
  cameras: Mapping[str, str]
  unread_cameras: Sequence[str]

  def digest(self) -> str:
    """Changes whenever what a policy is shown, or is compared with, does."""
    digest = hashlib.sha256()
    for frame in self.frames:
      digest.update(
        repr((frame.episode, frame.step, frame.instruction)).encode()
      )
      for array in (*frame.images.values(), frame.state, frame.action):
        if array is not None:
          digest.update(array.tobytes())
    return digest.hexdigest()

  def recorded_actions(self, horizon: int) -> np.ndarray:
    """Returns `[frames, horizon, values]`, with NaN past an episode's end."""
    return np.stack(
      [self.dataset.actions_from(index, horizon) for index in self.indices]
    )

  def donors(self) -> list[observations.Frame]:
    """Returns for each frame the next one that is from another episode."""
    frames, donors = list(self.frames), []
    for row, frame in enumerate(frames):
      later = frames[row + 1 :] + frames[:row]
      others = (other for other in later if other.episode != frame.episode)
      donors.append(next(others, later[0]))  # There may be only one episode.
    return donors


def draw(
  whole: dataset_lib.Dataset,
  source: Source,
  description: policy_lib.Description,
  seed: int,
) -> Sample:
  """Reads a sample, or refuses a policy that does not fit the dataset."""
  cameras = _match_cameras(whole, source.cameras, description)
  if description.robot is not None:
    robot = dataclasses.replace(whole.robot, cameras=tuple(cameras))
    robot.check_fits(description.robot, "the dataset")
  dataset = whole.with_cameras(list(cameras.values()))
  count = source.count or min(_USUAL_COUNT, len(dataset))
  errors.check_count("sample_count", count, least=2, most=len(dataset))
  needed = count * sum(image.nbytes for image in dataset[0].images.values())
  if needed > host.free_memory() / 2:
    raise errors.UserError(
      f"{count} frames take {needed / 1e9:.1f} GB, over half of the free "
      f"memory. Lower {errors.option('sample_count')}."
    )
  indices, frames = dataset.choose(count, seed), []
  for frame in dataset.read(indices):
    if not all(
      np.isfinite(values).all()
      for values in (frame.state, frame.action)
      if values is not None
    ):
      raise errors.UserError(
        f"Step {frame.step} of episode {frame.episode} in {dataset.address} "
        "has NaN or infinity in its state or action. Remove that episode."
      )
    images = {ours: frame.images[theirs] for ours, theirs in cameras.items()}
    frames.append(frame.replace(images=images))
  unread = [
    name for name in whole.robot.cameras if name not in cameras.values()
  ]
  return Sample(dataset, indices, frames, cameras, unread)


def _match_cameras(
  dataset: dataset_lib.Dataset,
  given: Sequence[str] | None,
  description: policy_lib.Description,
) -> dict[str, str]:
  """Returns the dataset's camera for each of the policy's."""
  ours, theirs = description.cameras, dataset.robot.cameras
  if given is None:
    by_name = {
      camera: alias
      for alias, camera in description.camera_aliases.items()
      if alias in theirs
    } | {camera: camera for camera in ours if camera in theirs}
    given = [by_name[camera] for camera in ours if camera in by_name]
  if len(set(given)) != len(given) or len(given) != len(ours):
    raise errors.UserError(
      f"The policy reads the cameras {', '.join(ours)}, and the dataset has "
      f"{', '.join(theirs)}. Name one of the dataset's for each of the "
      f"policy's, in that order, with {errors.option('data_cameras')}."
    )
  return dict(zip(ours, given, strict=True))

"""LIBERO's examples, recorded into the run's folder a task at a time.

C0 and C1 learn from episodes that the expert drives. C2 adds episodes that the
stage before it drives, labelled by the expert, and so learns from its errors.
"""

from collections.abc import Mapping
import functools
import logging
import math
import pathlib
from typing import Any, NamedTuple
import zlib

import jax
import numpy as np

from vlatrace_jax import env
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import observations
from vlatrace_jax.envs.libero import demonstrations
from vlatrace_jax.envs.libero import expert
from vlatrace_jax.envs.libero import suite as suite_lib
from vlatrace_jax.experiments.training import datasets
from vlatrace_jax.experiments.training import libero_losses
from vlatrace_jax.experiments.training import settings as settings_lib
from vlatrace_jax.interventions import building
from vlatrace_jax.models import base
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.models.tiny import pi05
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.system import files

_RECORDINGS = "recordings"
_CAPTION_GRID = 16
# A learner's episodes are longer than the expert's, so fewer are recorded.
_DRIVEN_SHARE = 0.4

_log = logging.getLogger(__name__)


class Dataset(NamedTuple):
  """Implements `datasets.Dataset`.

  Attributes:
    images: `[examples, cameras, height, width, 3]`.
    prompts: Instructions or captions.
    labels: For the auxiliary losses.
    actions: `[examples, horizon, 7]`, or None if the prompts are captions.
  """

  images: Any
  prompts: datasets.Prompts
  labels: libero_losses.Labels
  actions: Any

  @property
  def head_sizes(self) -> Mapping[str, int]:
    """The number of outputs of each auxiliary head."""
    return libero_losses.HEAD_SIZES

  def example(
    self, row: jax.Array, cameras: tuple[str, ...]
  ) -> datasets.Example:
    """Returns one example, inside `jit`."""
    assert cameras == demonstrations.CAMERAS
    labels, actions = jax.tree.map(
      lambda leaf: leaf[row], (self.labels, self.actions)
    )
    return datasets.Example(
      inputs=self.prompts.inputs(row, self.images[row]),
      actions=actions,
      aux_loss=functools.partial(
        libero_losses.loss, labels=labels, has_instruction=actions is not None
      ),
    )


class Environment:
  """Implements `datasets.Environment`."""

  records_ahead = False

  def __init__(self, settings: settings_lib.Settings, folder: pathlib.Path):
    """Takes the run's settings and folder, and checks LIBERO's files."""
    self._settings, self._folder = settings, folder
    self._tasks: list[tuple[suite_lib.Suite, int]] = []
    for name, tasks in expert.TASKS.items():
      suite = envs.load(name)
      assert isinstance(suite, suite_lib.Suite)
      suite.check_ready(tasks, demonstrations.CAMERAS)
      self._tasks += [(suite, task) for task in tasks]

  def sentences(self) -> list[str]:
    """Returns what a tokenizer should hold whole words for."""
    places = np.linspace(0, 1, _CAPTION_GRID, endpoint=False)
    return [
      text
      for suite, task in self._tasks
      for place in places
      for text in (
        suite.tasks[task].instruction,
        _caption(suite, task, np.full((3, 2), place)),
      )
    ]

  def load(self, stage: str, source: pathlib.Path | None) -> datasets.StageData:
    """Records what the folder lacks of a stage's episodes, and reads them."""
    recorded = self._recordings("c1", driver=None)
    actions = self._action_settings(recorded, source)
    if stage == "c2":
      assert source is not None
      recorded += self._recordings("c2", driver=source)
    sizes = pi05.libero_sizes(acts=stage != "c0")
    family = pi05.Family(sizes, self._folder / tiny_folder.TOKENIZER, actions)

    texts = [
      _caption(suite, task, keypoints[0])
      if stage == "c0"
      else suite.tasks[task].instruction
      for suite, task, recording in recorded
      for keypoints in recording.keypoints
    ]
    joined = jax.tree.map(
      lambda *parts: np.concatenate(parts),
      *[recording for _, _, recording in recorded],
    )
    dataset = Dataset(
      images=joined.images,
      prompts=datasets.tokenize(
        texts, family.caption if stage == "c0" else family.instruct
      ),
      labels=libero_losses.labels_of(joined),
      actions=None if stage == "c0" else joined.actions.astype(np.float32),
    )
    card = {
      "sizes": sizes,
      "suites": list(expert.TASKS),
      "tasks": expert.TASKS,
      "actions": actions,
    }
    return datasets.StageData(family, dataset, card)

  def _action_settings(
    self,
    recorded: list[tuple[suite_lib.Suite, int, demonstrations.Recording]],
    source: pathlib.Path | None,
  ) -> dict[str, Any]:
    """Returns the card's `actions`. A later stage keeps the first one's."""
    if source is not None:
      return tiny_folder.Stage(source).card["actions"]
    actions = np.concatenate([recording.actions for *_, recording in recorded])
    low, high = np.quantile(actions, [0.01, 0.99], axis=(0, 1)).tolist()
    return {
      "q01": low,
      "q99": high,
      "replan_steps": demonstrations.REPLAN_STEPS,
    }

  def _recordings(
    self, stage: str, driver: pathlib.Path | None
  ) -> list[tuple[suite_lib.Suite, int, demonstrations.Recording]]:
    """Returns each task's episodes, driven by a checkpoint or by the expert."""
    sizes = pi05.libero_sizes(acts=True)
    image_size = sizes["vision"]["patch"] * sizes["vision"]["grid"]
    actor = acting.Actor(models.load(driver)) if driver else None
    episodes = math.ceil(self._settings.episodes / len(self._tasks))
    if actor:
      episodes = math.ceil(episodes * _DRIVEN_SHARE)

    def resize(images: np.ndarray) -> np.ndarray:
      return np.stack(
        [base.resize_with_pad(image, image_size) for image in images]
      )

    recorded = []
    for suite, task in self._tasks:
      file = self._folder / _RECORDINGS / stage / f"{suite.name}_{task}.npz"
      if not file.exists():
        name = f"{stage} {suite.name} {task}"
        rng = np.random.default_rng(
          [self._settings.seed, zlib.crc32(name.encode())]
        )
        recording = demonstrations.record(
          suite,
          task,
          episodes=episodes,
          horizon=sizes["action_horizon"],
          resize=resize,
          rng=rng,
          driver=functools.partial(_act, actor, rng) if actor else None,
        )
        files.write_arrays(file, recording._asdict())
        _log.info(
          "%s: recorded %s task %d; %d of %d episodes succeeded.",
          stage,
          suite.name,
          task,
          recording.successes.sum(),
          len(recording.successes),
        )
      recorded.append((suite, task, _read(file)))
    return recorded


def _act(
  actor: acting.Actor,
  rng: np.random.Generator,
  instruction: str,
  observation: env.Observation,
) -> np.ndarray:
  """Implements `demonstrations.Driver`, given the first two arguments."""
  description = actor.description
  baseline = building.parse("baseline", description.stack)
  queries = [
    querying.Query(
      frame=observations.Frame.from_stacked(
        instruction, description.cameras, images, state
      ),
      condition=baseline,
      noise_seed=np.zeros(0, np.uint32),
      noise=rng.standard_normal(description.noise_shape, np.float32),
    )
    for images, state in zip(observation.images, observation.state, strict=True)
  ]
  return np.stack(actor.act(queries))


def _read(file: pathlib.Path) -> demonstrations.Recording:
  try:
    return demonstrations.Recording(**files.read_arrays(file))
  except (TypeError, ValueError) as error:
    raise errors.UserError(
      f"{file} is damaged ({error}). Delete it, and it is recorded again."
    ) from None


def _caption(suite: suite_lib.Suite, task: int, keypoints: np.ndarray) -> str:
  """Says where in the main image the hand and the task's two objects are."""
  problem = suite.problem(task)
  ((_, target, place),) = problem.goal
  categories = {**problem.objects, **problem.fixtures}
  names = ["hand", categories[target], categories[problem.owner(place)]]
  cells = np.clip(keypoints * _CAPTION_GRID, 0, _CAPTION_GRID - 1).astype(int)
  return " and ".join(
    f"{name.replace('_', ' ')} at {row} {column}"
    for name, (row, column) in zip(names, cells, strict=True)
  )

"""The tabletop's examples. Their images are drawn inside the training step."""

from collections.abc import Mapping
from concurrent import futures
import functools
import pathlib
import random
import threading
from typing import Any, NamedTuple

import jax

from vlatrace_jax.envs.tabletop import cameras as cameras_lib
from vlatrace_jax.envs.tabletop import captions
from vlatrace_jax.envs.tabletop import catalog
from vlatrace_jax.envs.tabletop import demonstrations
from vlatrace_jax.envs.tabletop import scene
from vlatrace_jax.experiments.training import datasets
from vlatrace_jax.experiments.training import settings as settings_lib
from vlatrace_jax.experiments.training import tabletop_losses
from vlatrace_jax.models.tiny import folder as tiny_folder

_FINE_TUNING_TASKS = [
  task for suite in catalog.FINE_TUNING for task in catalog.SUITES[suite]
]
# Every step gets a caption of its own, so C0 needs this many times fewer.
_EPISODES_PER_CAPTIONED_EPISODE = 8


class Dataset(NamedTuple):
  """Implements `datasets.Dataset`.

  Attributes:
    frames: What there is to see in each example.
    prompts: Instructions or captions.
    goals: `[examples, 2, 2]`, or None if the prompts are captions.
    actions: `[examples, horizon, 7]`, or None likewise.
  """

  frames: scene.Configuration
  prompts: datasets.Prompts
  goals: Any
  actions: Any

  @property
  def head_sizes(self) -> Mapping[str, int]:
    """The number of outputs of each auxiliary head."""
    return tabletop_losses.HEAD_SIZES

  def example(
    self, row: jax.Array, cameras: tuple[str, ...]
  ) -> datasets.Example:
    """Draws one example, inside `jit`."""
    frame, goal, actions = jax.tree.map(
      lambda leaf: leaf[row], (self.frames, self.goals, self.actions)
    )
    images, masks = cameras_lib.draw(frame, cameras)
    return datasets.Example(
      inputs=self.prompts.inputs(row, images),
      actions=actions,
      aux_loss=functools.partial(
        tabletop_losses.loss, frame=frame, masks=masks, goal=goal
      ),
    )


class Environment:
  """Implements `datasets.Environment`."""

  records_ahead = True

  def __init__(
    self,
    settings: settings_lib.Settings,
    folder: pathlib.Path,
    stop: threading.Event,
  ):
    """Takes the run's settings and folder, and an event that ends recording."""
    self._settings, self._folder, self._stop = settings, folder, stop

  def sentences(self) -> list[str]:
    """Returns what a tokenizer should hold whole words for."""
    frames, texts, *_ = demonstrations.record(
      catalog.random_task, episodes=400, horizon=1, seed="words"
    )
    return [*texts, *captions.describe(frames, "words")]

  def load(self, stage: str, source: pathlib.Path | None) -> datasets.StageData:
    """Records a stage's demonstrations, and tokenizes them."""
    del source  # The expert alone drives them.
    family_type = tiny_folder.FAMILIES[self._settings.family]
    sizes = family_type.sizes(acts=stage != "c0")
    family = family_type(sizes, self._folder / tiny_folder.TOKENIZER)

    def draw_task(rng: random.Random) -> catalog.Task:
      if self._stop.is_set():
        raise futures.CancelledError
      if stage == "c2":
        return rng.choice(_FINE_TUNING_TASKS)
      return catalog.random_task(rng)

    seed, episodes = (
      f"{stage} {self._settings.seed}",
      self._settings.episodes,
    )
    if stage == "c0":
      episodes //= _EPISODES_PER_CAPTIONED_EPISODE
    frames, texts, goals, actions = demonstrations.record(
      draw_task, episodes=episodes, horizon=family.horizon, seed=seed
    )
    if stage == "c0":
      described = captions.describe(frames, seed)
      prompts = datasets.tokenize(described, family.caption)
      dataset = Dataset(frames, prompts, goals=None, actions=None)
    else:
      prompts = datasets.tokenize(list(texts), family.instruct)
      dataset = Dataset(frames, prompts, goals=goals, actions=actions)
    card = {"sizes": sizes, "suites": catalog.FINE_TUNING}
    return datasets.StageData(family, dataset, card)

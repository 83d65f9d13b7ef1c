"""What each stage learns from."""

from concurrent import futures
import random
import threading
from typing import Any, NamedTuple

import numpy as np
import pandas

from vlatrace_jax import tokens
from vlatrace_jax.envs.tabletop import captions
from vlatrace_jax.envs.tabletop import catalog
from vlatrace_jax.envs.tabletop import demonstrations
from vlatrace_jax.envs.tabletop import scene
from vlatrace_jax.experiments.training import settings as settings_lib
from vlatrace_jax.models.tiny import family as family_lib

_FINE_TUNING = [
  task for suite in catalog.FINE_TUNING for task in catalog.SUITES[suite]
]
# Every moment gets a caption of its own, so few episodes give many.
_CAPTIONED_SHARE = 8


class Lesson(NamedTuple):
  """Examples, along a leading axis. Pictures are drawn as they are needed.

  Attributes:
    frames: What there is to see.
    prompts: Each example's row of the next two.
    token_ids: `[prompts, text]`.
    text_roles: `[prompts, text]`.
    goals: `[examples, 2, 2]`, or None if the prompts are captions.
    actions: `[examples, horizon, 7]`, or None likewise.
  """

  frames: scene.Frame
  prompts: Any
  token_ids: Any
  text_roles: Any
  goals: Any
  actions: Any


def prepare(
  family: family_lib.Family,
  stage: str,
  settings: settings_lib.Settings,
  stop: threading.Event,
) -> Lesson:
  """Records a stage's demonstrations and tokenizes them, unless stopped."""

  def draw_task(rng: random.Random) -> catalog.Task:
    if stop.is_set():
      raise futures.CancelledError
    return (
      rng.choice(_FINE_TUNING) if stage == "c2" else catalog.random_task(rng)
    )

  name, episodes = f"{stage} {settings.seed}", settings.episodes
  if stage == "c0":
    episodes //= _CAPTIONED_SHARE
  frames, texts, goals, actions = demonstrations.record(
    draw_task, episodes, family.horizon, name
  )
  tokenize = family.caption if stage == "c0" else family.instruct
  if stage == "c0":
    texts = np.array(captions.describe(frames, name), object)
  rows, distinct = pandas.factorize(texts)
  prompts = [np.stack(tokenize(text)) for text in distinct]
  longest = max((roles != tokens.Role.PADDING).sum() for _, roles in prompts)
  table = np.zeros((2, len(prompts), longest), np.int32)  # Zero is padding.
  for row, prompt in enumerate(prompts):
    table[:, row, : prompt.shape[1]] = prompt[:, :longest]
  return Lesson(
    frames,
    rows.astype(np.int32),
    table[0],
    table[1],
    None if stage == "c0" else goals,
    None if stage == "c0" else actions,
  )


def sentences() -> list[str]:
  """Returns what a tokenizer should hold whole words for."""
  frames, texts, *_ = demonstrations.record(
    catalog.random_task, 400, 1, "words"
  )
  return [*texts, *captions.describe(frames, "words")]

"""Makes a π0.5 or π0 policy of stored weights, whatever their format."""

from collections.abc import Callable
import dataclasses
import functools
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.models import base
from vlatrace_jax.models import benchmarks
from vlatrace_jax.models import embodiment as embodiment_lib
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import policy
from vlatrace_jax.models.pi05 import prompt
from vlatrace_jax.models.pi05 import recipe as recipe_lib
from vlatrace_jax.models.pi05 import statistics as statistics_lib
from vlatrace_jax.models.pi05 import torch_weights


@dataclasses.dataclass(frozen=True)
class Stored:
  """Weights that have been checked, but not yet read.

  Attributes:
    config: The sizes that their shapes imply.
    read: Takes a precision, and returns the network and the weights' digest.
    address: Their place, as a user would type it.
    folder: Where to look for their tokenizer, if anywhere.
  """

  config: network.Config
  read: Callable[[str], tuple[Any, str]]
  address: str
  folder: pathlib.Path | None


def from_torch(
  stored: tensors.Tensors,
  config: network.Config,
  *,
  address: str,
  folder: pathlib.Path | None,
) -> Stored:
  """Checks tensors that have the names of `torch_weights.canonical`."""
  layout = torch_weights.layout_of(config)
  layout.check(stored, address)
  return Stored(config, functools.partial(layout.read, stored), address, folder)


def make_policy(
  stored: Stored,
  options: options_lib.Options,
  *,
  recipe: recipe_lib.Recipe,
  statistics: statistics_lib.Statistics,
  embodiment: embodiment_lib.Embodiment | None,
  replan_steps: int,
  **origins: object,
) -> policy.Policy:
  """Returns the policy. `origins` say where its settings were found."""
  vocabulary = stored.config.vocabulary
  tokenizer = prompt.find(options.get("tokenizer"), stored.folder, vocabulary)
  is_calvin = recipe.state_width == policy.CALVIN_STATE_WIDTH
  return policy.Policy(
    stored.config,
    base.Weights(functools.partial(stored.read, options.dtype)),
    recipe=recipe,
    tokenizer=prompt.Tokenizer(tokenizer, vocabulary),
    statistics=statistics,
    embodiment=embodiment,
    dtype=options.dtype,
    replan_steps=replan_steps,
    suites=(benchmarks.CALVIN,) if is_calvin else (),
    **options.provenance(
      checkpoint=stored.address, **origins, tokenizer=tokenizer
    ),
  )


def make_like_fine_tuned(
  stored: Stored, options: options_lib.Options
) -> policy.Policy:
  """Returns a base model with the recipe and statistics of its fine-tune."""
  fine_tuned = options.fine_tuned_of(policy.Policy)
  if fine_tuned.description.family != stored.config.family:
    raise errors.UserError(
      f"{stored.address} is a {stored.config.family}, and cannot take the "
      f"recipe of a {fine_tuned.description.family}, which is of another "
      "family. Name the base model of that family."
    )
  model = make_policy(
    stored,
    options,
    recipe=fine_tuned.recipe,
    statistics=fine_tuned.statistics,
    embodiment=fine_tuned.embodiment,
    replan_steps=fine_tuned.description.replan_steps,
    norm_stats=fine_tuned.description.origins["norm_stats"],
  )
  model.changed_defaults = fine_tuned.changed_defaults
  return model


def make_encoder(stored: Stored, options: options_lib.Options) -> policy.Policy:
  """Returns a model that only encodes, and so needs no recipe or statistics."""
  config = dataclasses.replace(stored.config, expert_width=0, action_width=0)
  unit = statistics_lib.Quantiles(low=-np.ones(8), high=np.ones(8))
  return make_policy(
    dataclasses.replace(stored, config=config),
    options,
    recipe=recipe_lib.Recipe(action_horizon=1, state_in_prompt=False),
    statistics=statistics_lib.Statistics(state=unit, actions=unit),
    embodiment=embodiment_lib.Embodiment(),
    replan_steps=1,
  )

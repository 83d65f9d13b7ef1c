"""A trained stage on disk. `docs/tiny-models.md` describes the format."""

from collections.abc import Mapping
import hashlib
import json
import pathlib
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from safetensors import numpy as safetensors_numpy

from vlatrace_jax import errors
from vlatrace_jax import policy
from vlatrace_jax.models import base
from vlatrace_jax.models import named_weights
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.tiny import family as family_lib
from vlatrace_jax.models.tiny import openvla
from vlatrace_jax.models.tiny import pi05
from vlatrace_jax.system import files

# Version 2 added `tasks` and `actions`. A card without them is written as 1.
FORMAT_VERSION = 2
CARD = "vlatrace_model.json"
WEIGHTS = "weights.safetensors"
TOKENIZER = "tokenizer.model"
STAGES = ("c0", "c1", "c2")
FAMILIES: Mapping[str, type[family_lib.Family]] = {
  "pi05": pi05.Family,
  "openvla": openvla.Family,
}
SHIPPED = pathlib.Path(__file__).parent / "data"
BUILT_IN = ("pi05-tiny", "openvla-tiny", "pi05-tiny-libero")


def find(checkpoint: files.PathLike) -> pathlib.Path | None:
  """Returns the stage that a built-in name or a path stands for, if any."""
  text = str(checkpoint)
  name, _, stage = text.partition("/")
  if isinstance(checkpoint, str) and name in BUILT_IN:
    if pathlib.Path(text).exists():
      raise errors.UserError(
        f"--checkpoint={text} is both a built-in model and a path here. Write "
        f"./{text} for the path, or rename it to use the built-in one."
      )
    if stage and stage not in STAGES:
      raise errors.unknown(f"stage of {name}", stage, STAGES)
    return SHIPPED / name / (stage or STAGES[-1])
  if "://" in text:
    return None
  path = files.user_path("--checkpoint", checkpoint)
  # A training run stands for its last stage.
  choices = [path, *(path / stage for stage in reversed(STAGES))]
  return next((choice for choice in choices if (choice / CARD).is_file()), None)


def write(
  folder: pathlib.Path,
  card: Mapping[str, Any],
  weights: family_lib.Weights,
  tokenizer: bytes,
) -> None:
  """Publishes a stage. It counts as there once its card is."""
  halved = {name: np.asarray(weights[name], np.float16) for name in weights}
  for name, content in [
    (WEIGHTS, safetensors_numpy.save(halved)),
    (TOKENIZER, tokenizer),
  ]:
    with files.replacing(folder / name) as scratch:
      scratch.write_bytes(content)
  version = FORMAT_VERSION if "actions" in card else 1
  text = json.dumps({"format_version": version, **card}, indent=1)
  files.write_text(folder / CARD, text + "\n")


class Stage:
  """A stage, read and checked.

  Attributes:
    card: Its JSON file.
    family: Its network's sizes and its tokenizer.
    suites: Those that it was trained on.
    tasks: The tasks of each that it learned, if the card says.
    weights: As stored, by name.
    digest: Of its weights' file.
  """

  def __init__(self, folder: pathlib.Path):
    self._folder = folder
    try:
      self.card = json.loads((folder / CARD).read_bytes())
      version = self.card["format_version"]
      if version > FORMAT_VERSION:
        raise errors.UserError(
          f"{folder} has format version {version}, and this release reads up "
          f"to {FORMAT_VERSION}. Upgrade vlatrace-jax."
        )
      sizes, tokenizer = self.card["sizes"], folder / TOKENIZER
      if version == 1:
        self.family = FAMILIES[self.card["family"]](sizes, tokenizer)
      else:
        self.family = pi05.Family(sizes, tokenizer, self.card["actions"])
      self.tasks = {
        suite: tuple(tasks)
        for suite, tasks in self.card.get("tasks", {}).items()
      }
      self.suites = tuple(self.card["suites"])
      self._skeleton = self.family.skeleton()
      content = (folder / WEIGHTS).read_bytes()
      self.weights = safetensors_numpy.load(content)
      _check(self.weights, named_weights.of(self._skeleton))
    except errors.UserError:
      raise
    except (
      AttributeError,
      FileNotFoundError,
      KeyError,
      TypeError,
      ValueError,
      safetensors.SafetensorError,
    ) as error:
      raise errors.UserError(
        f"The checkpoint {folder} is damaged ({error!r}). Copy it again."
      ) from None
    self.digest = hashlib.sha256(content).hexdigest()

  @property
  def environment(self) -> str:
    """Where it was trained: `tabletop` or `libero`."""
    return self.suites[0].partition("_")[0]

  def open_policy(self, options: options_lib.Options) -> policy.Policy:
    """Returns its policy."""
    options = options.limited_to(self.family.options)
    dtype, folder = options.dtype, self._folder
    name = str(folder)
    if folder.is_relative_to(SHIPPED):
      name = folder.relative_to(SHIPPED).as_posix()

    def read_weights() -> tuple[Any, str]:
      shards = named_weights.shards(self._skeleton, dtype)
      held = {
        key: named_weights.hold(
          key,
          weight.astype(jnp.dtype(named_weights.dtype_of(key, dtype))),
          shards,
        )
        for key, weight in self.weights.items()
      }
      return named_weights.fill(self._skeleton, held), self.digest

    return self.family.open_policy(
      base.Weights(read_weights),
      dtype=dtype,
      origins={
        "checkpoint": name,
        "tokenizer": "its own",
        "norm_stats": "its own",
      },
      suites=self.suites,
      tasks=self.tasks,
      light=True,
      **options.chosen,
    )


def _check(stored: family_lib.Weights, expected: family_lib.Weights) -> None:
  if odd := stored.keys() ^ expected.keys():
    raise ValueError(f"{min(odd)} is missing or surplus")
  for name, weight in stored.items():
    if weight.shape != expected[name].shape:
      raise ValueError(f"{name} is {weight.shape}, not {expected[name].shape}")
    if not np.isfinite(weight).all():
      raise ValueError(f"{name} holds NaN or infinity")

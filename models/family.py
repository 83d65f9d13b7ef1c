"""How a family of models declares its formats, options and releases.

Declarations import neither JAX nor a loader, so that `--help` stays quick.
"""

from collections.abc import Callable, Mapping
import dataclasses
import pathlib
from typing import Any, NamedTuple

# In a checkpoint's name, this stands for each suite in turn.
SUITE = "{suite}"


@dataclasses.dataclass(frozen=True)
class Option:
  """An argument of `models.load`, which is a flag of the commands too.

  Attributes:
    name: The argument's and the flag's.
    kind: `str`, `int` or `bool`.
    help: What `--help` says.
  """

  name: str
  kind: type
  help: str


class Clues(NamedTuple):
  """What is known of a checkpoint before its weights are fetched.

  Attributes:
    address: As a user would type it.
    folder: Where its small files are.
    config: Its `config.json`, or nothing if it has none.
  """

  address: str
  folder: pathlib.Path
  config: Mapping[str, Any]

  @property
  def model_type(self) -> str:
    """The kind that its config names, in lerobot's or `transformers`' way."""
    return str(self.config.get("type") or self.config.get("model_type") or "")


@dataclasses.dataclass(frozen=True)
class Format:
  """One way in which a family's checkpoints are stored.

  Attributes:
    loader: `module:function`, inside the family's package. The function takes a
      `places.Place` and an `options.Options`, and returns the policy.
    options: Those that it takes. Any other is refused.
    model_type: The `type` or `model_type` in its `config.json`, if it has one.
    recognizes: Tells its checkpoints by other signs. This is asked first.
  """

  loader: str
  options: tuple[Option, ...]
  model_type: str | None = None
  recognizes: Callable[[Clues], bool] | None = None


@dataclasses.dataclass(frozen=True)
class Release:
  """A published checkpoint, with what its own files do not say.

  Attributes:
    address: A hub id or a `gs://` address, perhaps with `SUITE` in it.
    name: A short name for it, if it has one.
    rates: Its published success, by suite.
    rates_source: Who published those, and how their setup differs from ours.
    defaults: The options that it was evaluated with.
    is_base: Whether it is pretrained only, and so knows no benchmark's robot.
  """

  address: str
  name: str | None = None
  rates: Mapping[str, float] = dataclasses.field(default_factory=dict)
  rates_source: str = ""
  defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  is_base: bool = False


@dataclasses.dataclass(frozen=True)
class Family:
  """A family of models.

  Attributes:
    package: The package that holds its loaders.
    title: Its models' names, for messages.
    formats: The kinds of checkpoint that it opens.
    releases: Its published checkpoints.
  """

  package: str
  title: str
  formats: tuple[Format, ...]
  releases: tuple[Release, ...] = ()


def libero_rates(
  *, spatial: float, objects: float, goal: float, long: float
) -> dict[str, float]:
  """Returns `Release.rates` for LIBERO's four suites."""
  return {
    "libero_spatial": spatial,
    "libero_object": objects,
    "libero_goal": goal,
    "libero_10": long,
  }


# The options that several families take.
ACTION_HORIZON = Option(
  "action_horizon",
  int,
  "Actions in a chunk, where the checkpoint does not store that. By default as "
  "in the family's own config.",
)
REPLAN_STEPS = Option(
  "replan_steps",
  int,
  "Actions executed of each chunk. By default as in the family's own "
  "evaluation.",
)
TOKENIZER = Option(
  "tokenizer",
  str,
  "A tokenizer's file. By default the checkpoint's, else the family's.",
)
NORM_STATS = Option(
  "norm_stats",
  str,
  "Statistics, if the checkpoint has none or several: a file, an openpi asset "
  "id or a lerobot folder.",
)
CAMERA_NAMES = Option(
  "camera_names",
  str,
  "The cameras that a checkpoint was trained on, in the order of their tokens, "
  "such as top,wrist. By default as its files or its openpi config say.",
)
GRIPPER = Option(
  "gripper",
  str,
  "zero_closes or zero_opens, for training data whose gripper goes from 0 to "
  "1. It then becomes LIBERO's command, from -1 (open) to 1.",
)
BASE_CHECKPOINT = Option(
  "base_checkpoint",
  str,
  "What an unmerged LoRA adapter is applied to. By default what it names.",
)
# Every family takes this one without listing it.
DTYPE = Option(
  "dtype",
  str,
  "float32 or bfloat16. By default bfloat16 on accelerators, but for the "
  "small models.",
)

"""What a training run is asked for. Importing this loads no JAX."""

import dataclasses

from vlatrace_jax import errors
from vlatrace_jax.system import limits

STAGES = ("c0", "c1", "c2")
# The defaults, by environment.
STEPS = {
  "tabletop": {"c0": 300, "c1": 3500, "c2": 4000},
  "libero": {"c0": 150, "c1": 3000, "c2": 2000},
}
EPISODES = {"tabletop": 12_000, "libero": 600}


@dataclasses.dataclass(frozen=True)
class Settings:
  """All that decides a run's weights.

  Attributes:
    family: `pi05` or `openvla`.
    stages: Those to train, in order.
    steps: For each of `stages`. By default those of `STEPS`.
    checkpoint: A small model to start from, instead of random weights.
    batch_size: Examples in a step.
    episodes: Demonstrations for each stage of actions. The default suits the
      tabletop; `EPISODES` has LIBERO's.
    seed: Decides the first weights, the demonstrations and their order.
    planted_layer: The only layer at which C2's actions can read anything.
    environment: `tabletop` or `libero`.
  """

  family: str = "pi05"
  stages: tuple[str, ...] = STAGES
  steps: tuple[int, ...] | None = None
  checkpoint: str | None = None
  batch_size: int = 32
  episodes: int = EPISODES["tabletop"]
  seed: int = 0
  planted_layer: int | None = None
  environment: str = "tabletop"

  def __post_init__(self) -> None:
    if self.environment not in STEPS:
      raise errors.unknown("environment", self.environment, STEPS)
    if self.environment == "libero" and self.family != "pi05":
      raise errors.UserError(
        "Only --family=pi05 can be trained with --environment=libero."
      )
    for stage in self.stages:
      if stage not in STAGES:
        raise errors.unknown("stage", stage, STAGES)
    if not self.stages or ",".join(self.stages) not in ",".join(STAGES):
      raise errors.UserError(
        f"--stages={','.join(self.stages)} must name stages that follow one "
        "another, such as c1,c2."
      )
    if self.stages[0] != STAGES[0] and self.checkpoint is None:
      raise errors.UserError(
        f"{self.stages[0]} starts from an earlier stage. Name one as "
        f"--checkpoint, such as {self.family}-tiny/c0."
      )
    if self.steps is not None and len(self.steps) != len(self.stages):
      raise errors.UserError(
        f"--steps has {len(self.steps)} values; give one for each of "
        f"{','.join(self.stages)}."
      )
    for steps in self.steps or ():
      errors.check_count("steps", steps, most=2**31 - 1)
    limits.check("batch_size", self.batch_size)
    limits.check("episodes", self.episodes)
    errors.check_count("seed", self.seed, least=0, most=2**32 - 1)
    if self.planted_layer is not None and self.environment != "tabletop":
      raise errors.UserError("--planted_layer needs --environment=tabletop.")
    if self.planted_layer is not None and STAGES[-1] not in self.stages:
      raise errors.UserError("--planted_layer acts on c2; add it to --stages.")

  def steps_of(self, stage: str) -> int:
    """Returns how long a stage trains."""
    if self.steps is None:
      return STEPS[self.environment][stage]
    return self.steps[self.stages.index(stage)]

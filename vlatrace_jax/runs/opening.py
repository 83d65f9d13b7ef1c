"""Opens the checkpoints and suites that a study names."""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import Any, Self

from vlatrace_jax import env
from vlatrace_jax import envs
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.interventions import edit_lists
from vlatrace_jax.models import opening as models_opening
from vlatrace_jax.plugins import factories
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.storage import store
from vlatrace_jax.storage import videos

_USUAL_ENV_SEED = 7


@dataclasses.dataclass(frozen=True)
class OpenedStudy:
  """A study, with the objects that it runs on.

  Attributes:
    study: What to run.
    policy: From `models.load`, or a user's own.
    suites: From `envs.load`, or a user's own.
    second_policy: The one that runs second passes.
    cells_of_other_sweeps: The digest and suite of each comparison that the same
      command adds to the folder in other sweeps. `stop_early` allows for them.
    plan: Its own, if a trace has made that already. Any change drops it.
  """

  study: study_lib.Study
  policy: Any
  suites: Sequence[env.Suite]
  second_policy: policy_lib.Policy | None = None
  cells_of_other_sweeps: frozenset[tuple[str, str]] = frozenset()
  plan: plan_lib.Plan | None = None

  @property
  def description(self) -> policy_lib.Description:
    """That of the first suite's policy."""
    return policy_lib.for_suite(self.policy, self.suites[0].name).description

  def replace(self, **changes: Any) -> Self:
    """Returns a copy with some of its study's fields changed."""
    return dataclasses.replace(
      self, study=self.study.replace(**changes), plan=None
    )

  def with_suites(self, names: Sequence[str]) -> Self:
    """Returns a copy that runs in other suites."""
    study = self.study.replace(suites=names)
    suites = open_suites(study, self.description.env_seed)
    return dataclasses.replace(self, study=study, suites=suites, plan=None)


def open_study(
  study: study_lib.Study, *, is_run_folder: bool = True
) -> OpenedStudy:
  """Opens a study. Its checkpoint, which may be a large download, comes last.

  Args:
    study: It must name its suites.
    is_run_folder: Whether `output_dir` holds episodes, whose precision is then
      the default.

  Returns:
    The study, with its policies' weights still unread.
  """
  if study.videos:
    videos.encoder()
  if study.edits is not None:
    edit_lists.read_or_built_in(study.edits)
  suites = open_suites(study)
  for suite in suites:
    suite.choose_physics(study.physics)
    plan_lib.with_renderer(suite, study.renderer)
    # With the user's own recordings, the env_seed depends on the checkpoint.
    if not study.suite_options.get("starts_dir") or study.env_seed is not None:
      plan_lib.SuitePlan.of(suite, study)
  defaults = folder_defaults(study) if is_run_folder else {}
  policy = open_checkpoint(study.checkpoint, study.checkpoint_options, defaults)
  second_policy = None
  if study.second_checkpoint is not None:
    second_policy = open_checkpoint(
      study.second_checkpoint, study.checkpoint_options, defaults
    )
  opened = OpenedStudy(study, policy, suites, second_policy)
  return opened.with_suites(study.suites)  # Now with the family's env_seed.


def folder_defaults(study: study_lib.Study) -> dict[str, Any]:
  """Returns the options that a checkpoint takes from the study's folder."""
  return {"dtype": store.read_settings(study.folder).get("dtype")}


def open_checkpoint(
  checkpoint: str | None,
  options: Mapping[str, Any],
  defaults: Mapping[str, Any],
) -> policy_lib.Policy:
  """Calls `models.load`, with `defaults` for the options that are left out."""
  name = checkpoint or models.DEFAULT
  return models.load(name, **options_for(name, options, defaults))


def options_for(
  checkpoint: str, options: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
  """Adds defaults to a user's options, unless a factory would be given them."""
  if factories.is_factory(checkpoint.replace("{suite}", "_")):
    return dict(options)
  return {**defaults, **options}


def open_suites(
  study: study_lib.Study, usual_env_seed: int = _USUAL_ENV_SEED
) -> list[env.Suite]:
  """Opens each of a study's suites once."""
  return open_named_suites(
    study.suites, study.env_seed, study.suite_options, usual_env_seed
  )


def open_named_suites(
  names: Sequence[str],
  env_seed: int | None,
  options: Mapping[str, Any],
  usual_env_seed: int = _USUAL_ENV_SEED,
) -> list[env.Suite]:
  """Calls `envs.load` once for each name.

  Args:
    names: Of suites, files or factories.
    env_seed: The one that the user asked for, if any.
    options: Where LIBERO's files are.
    usual_env_seed: That of the family's published evaluation.

  Returns:
    The suites.
  """
  # Beside suites of ours, the options are meant for those.
  factory_options = options if all(map(factories.is_factory, names)) else {}
  suites: list[env.Suite] = []
  for name in dict.fromkeys(names):
    if factories.is_factory(name):
      suites.append(envs.load(name, env_seed, **factory_options))
      continue
    seed = env_seed
    if seed is None:  # LIBERO-CF's evaluator has one seed for every family.
      is_libero_cf = name.startswith("libero_cf_")
      seed = _USUAL_ENV_SEED if is_libero_cf else usual_env_seed
    suites.append(envs.load(name, seed, **options))
  return suites


def own_suites(checkpoint: str | None) -> tuple[str, ...]:
  """Returns the suites that a small model was trained for, or else none."""
  return models_opening.default_suites(checkpoint)


def small_model_benchmark(checkpoint: str | None) -> str | None:
  """Returns `tabletop` or `libero` for a small model, and else None."""
  names = own_suites(checkpoint)
  return names[0].partition("_")[0] if names else None


def is_tabletop_model(checkpoint: str | None) -> bool:
  """Returns whether a checkpoint is a small model of the tabletop."""
  return small_model_benchmark(checkpoint) == "tabletop"

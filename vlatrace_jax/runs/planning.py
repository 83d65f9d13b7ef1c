"""From the arguments of a sweep to its plan, with all that can be refused."""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
import logging
from typing import Any

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.conformance import calling
from vlatrace_jax.conformance import gate
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.interventions import edit_lists
from vlatrace_jax.interventions import editing
from vlatrace_jax.plugins import policies as own_policies
from vlatrace_jax.plugins import suites as own_suites
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import recording
from vlatrace_jax.storage import manifest as manifest_lib
from vlatrace_jax.system import files


@dataclasses.dataclass(frozen=True)
class Request:
  """The arguments of `sweep.run` that decide which episodes there are."""

  conditions: Sequence[str]
  windows: Sequence[str | int] = ("all",)
  heads: Sequence[str | int] = ("all",)
  tasks: Sequence[int] | None = None
  trials: int = 20
  max_steps: int | None = None
  seed: int = 0
  physics: str = "auto"
  edits: files.PathLike | None = None
  guide: policy_lib.Policy | None = None
  attention: recording.Attention | None = None
  renderer: str | None = None


def prepare(
  policy: Any,
  suites: env.Suite | Sequence[env.Suite],
  request: Request,
  policy_batch_size: int | None,
) -> tuple[plan_lib.Plan, dict[str, acting.Actor]]:
  """Returns the plan, and an actor for each suite.

  Nothing is compiled yet, unless a user's own policy has to be checked.
  """
  given = suites if isinstance(suites, Sequence) else [suites]
  suites = [own_suites.complete(it) for it in given]
  policy = own_policies.complete(policy)
  if request.guide is not None:
    second = own_policies.complete(request.guide)
    request = dataclasses.replace(request, guide=second)
  names = [suite.name for suite in suites]
  if not names or len(set(names)) != len(names):
    raise errors.UserError(f"Name each suite once, and at least one: {names}.")
  policies = {name: policy_lib.for_suite(policy, name) for name in names}
  described = policies[names[0]].description
  attention = request.attention.resolve(described) if request.attention else {}
  watch = acting.AttentionAverage(
    *(tuple(attention.get(it, ())) for it in ("heads", "denoising_steps"))
  )
  actors = acting.one_for_each(
    policies, policy_batch_size, watch, request.guide
  )
  suites = [_fit(suite, described, request.seed) for suite in suites]
  suites = [with_renderer(suite, request.renderer) for suite in suites]
  parts = [
    plan_lib.Part.of(it, request.tasks, request.trials, request.max_steps)
    for it in suites
  ]
  conditions = conditions_lib.expand(
    request.conditions, described.stack, request.windows, request.heads
  )
  choosers = list(filter(own_suites.has_engines, suites)) or suites
  engines = {suite.choose_physics(request.physics) for suite in choosers}
  # Only MuJoCo's own engine runs every world.
  physics = engines.pop() if len(engines) == 1 else "mujoco"
  catalog, meanings = _edits(request.edits, conditions, parts)
  guide = _guide_digest(request.guide, conditions, policies)
  settings = {"seed": int(request.seed), "physics": physics}
  if request.renderer not in (None, manifest_lib.USUAL_RENDERER):
    settings["renderer"] = request.renderer
  plan = plan_lib.Plan(
    parts,
    conditions,
    policies,
    policy.pattern
    if isinstance(policy, policy_lib.PerSuiteCheckpoint)
    else None,
    settings,
    {it.label: it.digest(meanings, guide) for it in conditions},
    catalog,
    attention,
  )
  plan.check_playable()
  verify(plan, plan.policies, conditions, attention=bool(attention))
  if request.guide is not None:
    guides = {it: policy_lib.for_suite(request.guide, it) for it in names}
    guided = [it for it in conditions if it.guidance and it.guidance.second]
    verify(plan, guides, guided)
  return plan, actors


def verify(
  plan: plan_lib.Plan,
  policies: Mapping[str, policy_lib.Policy],
  conditions: Sequence[conditions_lib.Condition],
  **use: Any,
) -> None:
  """Refuses any user's policy that would ignore a knockout in its suites.

  Args:
    plan: Has the suites.
    policies: The one that plays each.
    conditions: What they will be run under.
    **use: As for `gate.require`.
  """
  for policy in {id(it): it for it in policies.values()}.values():
    if own_policies.is_built_in(policy):
      continue
    parts = [it for it in plan.parts if policies[it.suite.name] is policy]
    texts = [it.suite.tasks[t].instruction for it in parts for t in it.tasks]
    for edited in plan.edits.values():
      texts += [it.brief.instruction for it in edited.values()]
    samples = functools.partial(
      calling.observed,
      *(parts[0].suite, parts[0].tasks),
      *(policy.description.cameras, plan.own_settings["physics"]),
    )
    texts = list(dict.fromkeys(texts))
    gate.require(policy, conditions, samples, instructions=texts, **use)
    if plan.pattern is not None:  # Its checkpoints take turns in memory.
      policy.release()


def with_renderer(suite: env.Suite, name: str | None) -> env.Suite:
  """Returns a suite drawn by a renderer, or refuses one that has no choice."""
  if name is None:
    return suite
  if not hasattr(suite, "with_renderer"):
    raise errors.UserError(
      f"--renderer={name} is for LIBERO, and {suite.name} draws its own "
      "pictures. Leave the flag out."
    )
  return suite.with_renderer(name)


def read_edits(file: files.PathLike | None) -> list[edit_lists.Edit]:
  """Reads a user's list, or the built-in one."""
  if file is None:
    return edit_lists.read(edit_lists.BUILT_IN)
  return edit_lists.read(files.user_path("--edits", file))


def _fit(
  suite: env.Suite, described: policy_lib.Description, seed: int
) -> env.Suite:
  """Returns a suite with the sweep's starts and the policy's kind of action."""
  if isinstance(suite, env.SeededSuite):
    suite = suite.with_seed(seed)
  if not described.absolute_actions:
    return suite
  if not isinstance(suite, env.AbsoluteSuite):
    raise errors.UserError(
      f"This policy's actions are absolute poses, which {suite.name} does not "
      "take. Choose a LIBERO suite."
    )
  return suite.with_absolute_actions()


def _edits(
  file: files.PathLike | None,
  conditions: Sequence[conditions_lib.Condition],
  parts: Sequence[plan_lib.Part],
) -> tuple[editing.Catalog, dict[str, str]]:
  """Returns the edits that conditions name, and a digest of each."""
  names = dict.fromkeys(it.edit for it in conditions if it.edit)
  listed = read_edits(file) if names or file is not None else []
  rows = [edit for edit in listed if edit.id in names]
  catalog = editing.resolve(rows, [part.suite for part in parts])
  played = {(part.suite.name, task) for part in parts for task in part.tasks}
  for name in names:
    if name not in {edit.id for edit in rows}:
      raise errors.unknown("edit", name, {edit.id: 0 for edit in listed})
    if not played & catalog.get(name, {}).keys():
      first = next(edit for edit in rows if edit.id == name)
      raise first.error(
        f"edit={name} is for {first.suite} task {first.task}, which this sweep "
        "does not play. Change --suite or --tasks, or leave the edit out."
      )
    for (suite, task), edited in catalog[name].items():
      if edited.remark:
        logging.getLogger(__name__).warning(
          "edit=%s has no new goal on %s task %d: %s.",
          *(name, suite, task, edited.remark),
        )
  return catalog, {name: editing.digest(rows, name) for name in names}


def _guide_digest(
  guide: policy_lib.Policy | None,
  conditions: Sequence[conditions_lib.Condition],
  policies: Mapping[str, policy_lib.Policy],
) -> str:
  wanted = any(it.guidance and it.guidance.second for it in conditions)
  if wanted != (guide is not None):
    raise errors.UserError(
      "--guide_checkpoint and a condition with guidance_va=WEIGHT need each "
      "other. Give both, or neither."
    )
  if guide is None:
    return ""
  if isinstance(guide, policy_lib.PerSuiteCheckpoint):
    raise errors.UserError("--guide_checkpoint must be a single checkpoint.")
  for suite, policy in policies.items():
    second = policy_lib.for_suite(guide, suite)
    ours, its = (
      {"family": it.family, **it.settings, **it.suite_settings}
      for it in (policy.description, second.description)
    )
    changes = errors.changed_flags(ours, its)
    if policy.description.stack != second.description.stack:
      changes = changes or "its layers differ"
    if changes:
      raise errors.UserError(
        "Guidance mixes normalized actions, so --guide_checkpoint must have "
        f"the sizes, recipe and statistics of --checkpoint. In it, {changes}."
      )
  return second.digest

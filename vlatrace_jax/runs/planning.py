"""From an opened study to its plan, refusing all that can be refused early."""

from collections.abc import Mapping, Sequence
import functools
from typing import Any

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.conformance import calling
from vlatrace_jax.conformance import gate
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.plugins import policies as user_policies
from vlatrace_jax.plugins import suites as user_suites
from vlatrace_jax.runs import cells
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runs import suite_names
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import batching
from vlatrace_jax.storage import manifest as manifest_lib


def prepare(
  opened: opening.OpenedStudy, stored: Mapping[str, Any]
) -> plan_lib.Plan:
  """Plans a sweep. Nothing is compiled, unless a user's policy is checked.

  Args:
    opened: What to run.
    stored: The settings of the episodes that its folder holds. Whatever the
      study leaves at its default follows them.

  Returns:
    The plan.
  """
  study = opened.study
  if study.physics == "auto":
    study = study.replace(physics=stored.get("physics", "auto"))
  study = study.replace(renderer=study.renderer or stored.get("renderer"))
  suites = [user_suites.complete(suite) for suite in opened.suites]
  if stored:
    suites = suite_names.resuming(suites, study.folder)
  names = [suite.name for suite in suites]
  if not names or len(set(names)) != len(names):
    raise errors.UserError(
      f"Name each suite once, and at least one: {names}. Task files go by the "
      "name of their file or folder, so those must differ."
    )

  policy = user_policies.complete(policy_lib.resuming(opened.policy, stored))
  second_policy = None
  if opened.second_policy is not None:
    resumed = policy_lib.resuming(opened.second_policy, stored)
    second_policy = user_policies.complete(resumed)
  policies = {name: policy_lib.for_suite(policy, name) for name in names}
  for suite in suites:
    robot, trained = env.robot_of(suite), policies[suite.name].description.robot
    if robot and trained:
      robot.check_fits(trained, suite.name)
  description = policies[names[0]].description
  attention = study.attention.resolve(description) if study.attention else {}

  suites = [
    adapt(
      suite,
      seed=study.seed,
      absolute_actions=description.absolute_actions,
      renderer=study.renderer,
    )
    for suite in suites
  ]
  parts = [
    plan_lib.SuitePlan.of(suite, study, description.tasks.get(suite.name))
    for suite in suites
  ]
  resources = base.Resources(
    policies=policies,
    tasks=[(part.suite, part.tasks) for part in parts],
    edits=study.edits,
    second_policy=second_policy,
    max_steps=max(part.max_steps for part in parts),
    seed=study.seed,
  )
  conditions = building.expand(
    study.conditions or (),
    description.stack,
    windows=study.windows,
    heads=study.heads,
    resources=resources,
    controls=study.controls,
  )
  labels = {condition.label for condition in conditions}
  if study.stop_early is not None and cells.BASELINE not in labels:
    raise errors.UserError(
      f"{errors.option('stop_early')} tests each condition against the "
      f"baseline. Add baseline to {errors.option('conditions')}."
    )
  episodes = plan_lib.count_episodes(parts, conditions)
  actors = acting.one_for_each(
    policies,
    batching.at_most(study.policy_batch_size, episodes),
    attention_average=acting.AttentionAverage.from_settings(attention),
    second_policy=second_policy,
  )
  is_per_suite = isinstance(policy, policy_lib.PerSuiteCheckpoint)
  plan = plan_lib.Plan(
    suites=parts,
    conditions=conditions,
    policies=policies,
    actors=actors,
    pattern=policy.pattern if is_per_suite else None,
    run_settings=_run_settings(study, suites),
    attention=attention,
    resources=resources,
  )
  plan.check_runnable()

  verify(plan, policies, conditions, attention=bool(attention))
  if second_policy is not None:
    verify(
      plan,
      {name: policy_lib.for_suite(second_policy, name) for name in names},
      [
        condition
        for condition in conditions
        if base.Need.SECOND_POLICY in condition.needs
      ],
    )
  return plan


def verify(
  plan: plan_lib.Plan,
  policies: Mapping[str, policy_lib.Policy],
  conditions: Sequence[conditions_lib.Condition],
  **use: Any,
) -> None:
  """Refuses any user's policy that would ignore a knockout in its suites.

  Args:
    plan: Has the suites.
    policies: The one that runs each suite.
    conditions: What they will be run under.
    **use: As for `gate.require`.
  """
  for policy in {id(policy): policy for policy in policies.values()}.values():
    if user_policies.is_built_in(policy):
      continue
    parts = [part for part in plan.suites if policies[part.name] is policy]
    instructions = [
      part.suite.tasks[task].instruction
      for part in parts
      for task in part.tasks
    ]
    for part in parts:
      edited = plan.edited_tasks(part, part.tasks)
      instructions += [spec.instruction for _, spec in edited]
    observe = functools.partial(
      calling.first_frames,
      parts[0].suite,
      parts[0].tasks,
      policy.description.cameras,
      plan.run_settings["physics"],
    )
    instructions = list(dict.fromkeys(instructions))
    gate.require(policy, conditions, observe, instructions=instructions, **use)
    if plan.pattern is not None:  # Only one checkpoint fits in memory.
      policy.release()


def adapt(
  suite: env.Suite, *, seed: int, absolute_actions: bool, renderer: str | None
) -> env.Suite:
  """Gives a suite the study's seed and renderer, and the policy's actions."""
  if isinstance(suite, env.SeededSuite):
    suite = suite.with_seed(seed)
  if absolute_actions:
    if not isinstance(suite, env.AbsoluteSuite):
      raise errors.UserError(
        f"This policy's actions are absolute poses, which {suite.name} does "
        "not take. Choose a LIBERO suite."
      )
    suite = suite.with_absolute_actions()
  return plan_lib.with_renderer(suite, renderer)


def _run_settings(
  study: study_lib.Study, suites: Sequence[env.Suite]
) -> dict[str, Any]:
  with_engines = list(filter(user_suites.has_engines, suites)) or suites
  engines = {suite.choose_physics(study.physics) for suite in with_engines}
  # Only MuJoCo's own engine runs every suite.
  physics = engines.pop() if len(engines) == 1 else "mujoco"
  settings = {"seed": int(study.seed), "physics": physics}
  if study.renderer not in (None, manifest_lib.USUAL_RENDERER):
    settings["renderer"] = study.renderer
  return settings

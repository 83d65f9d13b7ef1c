"""From the arguments of a sweep to its plan, with all that can be refused."""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
from typing import Any

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.conformance import calling
from vlatrace_jax.conformance import gate
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.interventions import labels as labels_lib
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

  conditions: Sequence[labels_lib.Spec]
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
  watch = acting.AttentionAverage.from_settings(attention)
  actors = acting.one_for_each(
    policies, policy_batch_size, watch, request.guide
  )
  suites = [_fit(suite, described, request.seed) for suite in suites]
  suites = [with_renderer(suite, request.renderer) for suite in suites]
  parts = [
    plan_lib.Part.of(it, request.tasks, request.trials, request.max_steps)
    for it in suites
  ]
  resources = base.Resources(
    policies=policies,
    tasks=[(part.suite, part.tasks) for part in parts],
    edits=request.edits,
    second_policy=request.guide,
  )
  conditions = conditions_lib.expand(
    request.conditions,
    described.stack,
    request.windows,
    request.heads,
    resources=resources,
  )
  choosers = list(filter(own_suites.has_engines, suites)) or suites
  engines = {suite.choose_physics(request.physics) for suite in choosers}
  # Only MuJoCo's own engine runs every world.
  physics = engines.pop() if len(engines) == 1 else "mujoco"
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
    attention,
  )
  plan.check_playable()
  verify(plan, plan.policies, conditions, attention=bool(attention))
  if request.guide is not None:
    seconds = {
      name: policy_lib.for_suite(request.guide, name) for name in names
    }
    with_second = [
      condition
      for condition in conditions
      if base.Need.SECOND_POLICY in condition.needs
    ]
    verify(plan, seconds, with_second)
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
    for part in parts:
      edited = plan.edited_tasks(part, part.tasks)
      texts += [spec.instruction for _, spec in edited]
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

"""Says what a served sweep asks of a run folder."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.report import provenance
from vlatrace_jax.serving import adapter as adapter_lib
from vlatrace_jax.serving import edits
from vlatrace_jax.storage import manifest as manifest_lib
from vlatrace_jax.storage import store


def enter(
  writer: store.Writer,
  adapter: adapter_lib.Adapter,
  *,
  conditions: Sequence[conditions_lib.Condition],
  tasks: Sequence[int],
  trials: int,
  seed: int,
  attention: Mapping[str, Any],
  flags: Mapping[str, Any],
) -> None:
  """Adds a run to the manifest, unless it would alter a stored episode."""
  description, digest = adapter.policy.description, adapter.policy.digest
  shared, own = manifest_lib.policy_settings(
    description, one_of_several=adapter.one_of_several
  )
  if adapter.one_of_several:
    own["checkpoint"], digest = digest, store.ONE_FOR_EACH_SUITE
  most_steps = max(map(adapter.step_limit, range(len(adapter.tasks))))
  # Earlier clients have named the targets of these.
  known = writer.manifest.suites.get(adapter.name, {}).get("tasks", {})
  suite = manifest_lib.SuiteUpdate(
    settings={"max_steps": most_steps, "env_seed": adapter.env_seed, **own},
    tasks=adapter.tasks,
    asked={
      task: known.get(str(task)) or _new_task(adapter, task) for task in tasks
    },
    caveats={task: _caveats(adapter, task) for task in tasks},
    published_rate=description.published_rates.get(adapter.name),
  )
  update = manifest_lib.ManifestUpdate(
    settings=shared | {"seed": seed, "physics": provenance.CLIENTS_PHYSICS},
    digests={condition.label: condition.digest for condition in conditions},
    suites={adapter.name: suite},
    trials=trials,
    attention=attention,
    origins=description.origins,
  )
  update.check_fits(writer)
  about_run: dict[str, Any] = {
    "flags": dict(flags),
    "shard": "0/1",
    "renderer": {"renderer": "the client's"},
  }
  for condition in conditions:
    skipped = [
      task for task in tasks if not condition.applies_to(adapter.name, task)
    ]
    if skipped:
      by_digest = about_run.setdefault("skipped_tasks", {})
      by_digest[condition.digest] = {adapter.name: skipped}
  update.apply(writer, digest, **about_run)
  for condition in conditions:
    if stored := edits.as_stored(condition):
      writer.manifest.edits.setdefault(condition.digest, {}).update(stored)


def _new_task(adapter: adapter_lib.Adapter, task: int) -> dict[str, Any]:
  instruction = adapter.tasks[task].instruction
  return {"instruction": instruction, "targets": [], "goals": {}}


def _caveats(adapter: adapter_lib.Adapter, task: int) -> list[str]:
  return adapter.policy_caveats + manifest_lib.step_caveats(
    adapter.step_limit(task), adapter.usual_steps(task)
  )

"""Says what a sweep over the wire asks of a run folder."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlatrace_jax.report import provenance
from vlatrace_jax.serving import adapter as adapter_lib
from vlatrace_jax.storage import manifest as manifest_lib
from vlatrace_jax.storage import store


def enter(
  writer: store.Writer,
  adapter: adapter_lib.Adapter,
  *,
  digests: Mapping[str, str],
  tasks: Sequence[int],
  trials: int,
  seed: int,
  attention: Mapping[str, Any],
  flags: Mapping[str, Any],
) -> None:
  """Adds a run to the manifest, unless it would alter a stored episode."""
  described, digest = adapter.policy.description, adapter.policy.digest
  shared, own = manifest_lib.policy_settings(
    described, one_of_several=adapter.one_of_several
  )
  if adapter.one_of_several:
    own["checkpoint"], digest = digest, store.ONE_FOR_EACH_SUITE
  most_steps = max(map(adapter.step_limit, range(len(adapter.tasks))))
  # Earlier clients have named the targets of these.
  known = writer.manifest.suites.get(adapter.name, {}).get("tasks", {})
  suite = manifest_lib.Suite(
    {"max_steps": most_steps, "env_seed": adapter.env_seed, **own},
    adapter.tasks,
    {it: known.get(str(it)) or _unplayed(adapter, it) for it in tasks},
    {it: _caveats(adapter, it) for it in tasks},
    described.published_rates.get(adapter.name),
  )
  intent = manifest_lib.ManifestUpdate(
    shared | {"seed": seed, "physics": provenance.CLIENTS_PHYSICS},
    *(digests, {adapter.name: suite}, trials, attention, described.origins),
  )
  intent.check_fits(writer)
  renderer = {"renderer": "the client's"}
  intent.enter(
    writer, digest, flags=dict(flags), shard="0/1", renderer=renderer
  )


def _unplayed(adapter: adapter_lib.Adapter, task: int) -> dict[str, Any]:
  instruction = adapter.tasks[task].instruction
  return {"instruction": instruction, "targets": [], "goals": {}}


def _caveats(adapter: adapter_lib.Adapter, task: int) -> list[str]:
  return manifest_lib.step_caveats(
    adapter.step_limit(task), adapter.usual_steps(task)
  )

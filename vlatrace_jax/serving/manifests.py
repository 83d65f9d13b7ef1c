"""Enters a sweep over the wire in a run folder, or refuses the folder."""

from collections.abc import Mapping, Sequence
import datetime
from typing import Any

from vlatrace_jax import devices
from vlatrace_jax import errors
from vlatrace_jax.report import making
from vlatrace_jax.runs import store
from vlatrace_jax.serving import adapter as adapter_lib
from vlatrace_jax.system import host

_PER_SUITE = ("tokenizer", "norm_stats")


def enter(
  writer: store.Writer,
  adapter: adapter_lib.Adapter,
  digests: Mapping[str, str],
  tasks: Sequence[int],
  seed: int,
  run: Mapping[str, Any],
) -> None:
  """Adds a run to the manifest, unless it would alter a stored episode.

  Args:
    writer: The folder.
    adapter: The policy and the benchmark.
    digests: The digest of each label's condition.
    tasks: Those to play.
    seed: Decides the policy's noise.
    run: The `trials`, and what else is known of the command.
  """
  policy, name = adapter.policy, adapter.name
  described = policy.description
  settings = {"family": described.family, **described.settings}
  settings |= {"seed": seed, "physics": making.CLIENTS_PHYSICS}
  limits = map(adapter.step_limit, range(len(adapter.tasks)))
  of_suite: dict[str, Any] = {
    "max_steps": max(limits),
    "env_seed": adapter.env_seed,
    **described.suite_settings,
  }
  digest = policy.digest
  if adapter.one_of_several:
    of_suite |= {it: settings.pop(it) for it in _PER_SUITE if it in settings}
    of_suite["checkpoint"], digest = digest, store.ONE_FOR_EACH_SUITE

  played = {key.task for key in writer.entries if key.suite == name}
  if not writer.entries:  # Nothing came of earlier runs.
    writer.manifest = store.Manifest(
      checkpoint_digest=digest, settings=settings
    )
  manifest = writer.manifest
  writer.refuse_changes(
    {**manifest.settings, "checkpoint": manifest.checkpoint_digest},
    {**settings, "checkpoint": digest},
  )
  stored = manifest.suites[name] if played else {}
  if played:
    writer.refuse_changes(stored, of_suite, f" of {name}")
  for label, own in digests.items():
    if manifest.conditions.setdefault(label, own) != own:
      raise errors.UserError(
        f"{label} is not what it was in {writer.folder}. Use the same "
        "--checkpoint, or choose another --output_dir."
      )

  caveats = {
    text: played.intersection(of)
    for text, of in stored.get("caveats", {}).items()
  }
  for task in tasks:
    limit, usual = adapter.step_limit(task), adapter.usual_steps(task)
    if limit != usual:
      text = f"episodes end after {limit} steps instead of {usual}"
      caveats.setdefault(text, set()).add(task)
  asked = {
    str(task): {
      "instruction": adapter.tasks[task].instruction,
      "targets": [],
      "goals": {},
    }
    for task in tasks
  }
  manifest.suites[name] = of_suite | {
    "task_count": len(adapter.tasks),
    "task_names": [task.name for task in adapter.tasks],
    "tasks": asked | manifest.suites.get(name, {}).get("tasks", {}),
    "published_rate": described.published_rates.get(name),
    "caveats": {text: sorted(of) for text, of in caveats.items() if of},
  }
  now = datetime.datetime.now(datetime.UTC)
  manifest.runs.append(
    {
      "started": now.isoformat(timespec="seconds"),
      "origins": dict(described.origins),
      "versions": host.versions(),
      "device": devices.kind(),
      "batch_size": None,
      "renderer": {"renderer": "the client's"},
      "conditions": list(digests),
      "tasks": {name: list(tasks)},
      **run,
    }
  )

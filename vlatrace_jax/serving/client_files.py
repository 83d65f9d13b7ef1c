"""Writes what `vla-eval` needs to run the episodes that a folder lacks."""

import collections
import importlib.resources
import json
import pathlib
from typing import Any

from vlatrace_jax.serving import ledger as ledger_lib
from vlatrace_jax.system import files

FOLDER, CONFIG = "client", "vla-eval.yaml"
KEY_VARIABLE = "VLATRACE_API_KEY"

_PACKAGE = "vlatrace_client"
_TIMEOUT = 600  # Seconds. A prompt of a new length compiles.


def write(
  folder: pathlib.Path,
  ledger: ledger_lib.Ledger,
  address: str,
  *,
  run: int,
  keyed: bool,
) -> pathlib.Path:
  """Writes a config with our client classes beside it, and returns its path."""
  home = folder / FOLDER
  source = importlib.resources.files(
    f"vlatrace_jax.serving.adapters.{_PACKAGE}"
  )
  (home / _PACKAGE).mkdir(parents=True, exist_ok=True)
  for file in source.iterdir():
    if file.name.endswith(".py"):
      files.write_text(home / _PACKAGE / file.name, file.read_text("utf-8"))
  if keyed:  # The key itself stays out of the folder.
    address = address.replace("//", f"//any:${{oc.env:{KEY_VARIABLE}}}@")
  config = {
    "server": {"url": address, "timeout": _TIMEOUT},
    "benchmarks": _benchmarks(ledger, run),
  }
  files.write_text(home / CONFIG, json.dumps(config) + "\n")  # JSON is YAML.
  return home / CONFIG


def _benchmarks(ledger: ledger_lib.Ledger, run: int) -> list[dict[str, Any]]:
  """Returns an entry for each condition, so that vla-eval counts it apart."""
  adapter = ledger.adapter
  groups: dict = collections.defaultdict(lambda: collections.defaultdict(list))
  for key in sorted(ledger.missing()):
    alone = key.task if adapter.one_task_at_a_time else None
    groups[key.condition_digest][alone].append([key.task, key.trial])
  entries: list[dict[str, Any]] = []
  for digest, condition in ledger.conditions.items():
    for task, starts in groups[digest].items():
      parameters = {
        **adapter.own_client_parameters(task),
        "condition": condition.label,
        "send_masks": ledger.needs_masks(condition),
        # One text, since OmegaConf takes a millisecond for each item of a list.
        "starts": " ".join(f"{task}:{trial}" for task, trial in starts),
      }
      entries.append(
        {
          "benchmark": f"{_PACKAGE}.{adapter.client}",
          # Shards share a queue by this name, so it is never used twice.
          "name": f"run{run}_{len(entries)}",
          "subname": condition.label,
          "params": parameters,
        }
      )
  return entries

"""Runs the checks, prints each result, and keeps `selftest.json` up to date."""

from collections.abc import Callable, Iterator, Sequence
import contextlib
import datetime
import json
import logging
import math
import os
import pathlib
import platform
import textwrap
import time
import traceback
from typing import Any

import jax

from vlatrace_jax import errors
from vlatrace_jax.experiments.selftests import checking
from vlatrace_jax.experiments.selftests import kernels
from vlatrace_jax.experiments.selftests import libero
from vlatrace_jax.experiments.selftests import policies
from vlatrace_jax.experiments.selftests import speed
from vlatrace_jax.experiments.selftests import tabletop
from vlatrace_jax.system import files
from vlatrace_jax.system import host

FORMAT_VERSION = 1
REPORT = "selftest.json"

_GROUPS: tuple[Callable[[checking.Options], Iterator[checking.Check]], ...] = (
  kernels.device_checks,
  kernels.attention_checks,
  policies.checks,
  kernels.cka_checks,
  tabletop.checks,
  libero.renderer_checks,
  libero.physics_checks,
  speed.checks,
)
# Only these variables are reported, since others may hold secrets.
_VARIABLES = (
  "CUDA_VISIBLE_DEVICES",
  "JAX_DEFAULT_MATMUL_PRECISION",
  "JAX_ENABLE_X64",
  "JAX_PLATFORMS",
  "MUJOCO_EGL_DEVICE_ID",
  "NVIDIA_TF32_OVERRIDE",
  "VLATRACE_FUSED_ATTENTION",
  "VLATRACE_GL",
  "VLATRACE_WEIGHT_SHARDS",
  "XLA_FLAGS",
  "XLA_PYTHON_CLIENT_PREALLOCATE",
)
_LABELS = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}
_INDENT = 8

Json = dict[str, Any]


def choose(
  names: Sequence[str] | None, options: checking.Options
) -> list[checking.Check]:
  """Returns the checks that have one of the names, or are in such a group."""
  every = [check for group in _GROUPS for check in group(options)]
  if names is None:
    return every
  known = {name: None for check in every for name in _names_of(check)}
  for name in names:
    if name not in known:
      raise errors.unknown("check", name, known)
  return [check for check in every if set(names) & set(_names_of(check))]


def run(checks: Sequence[checking.Check], folder: pathlib.Path) -> Json:
  """Runs every check, whichever fail, and returns the report."""
  now = datetime.datetime.now(datetime.UTC)
  results: list[Json] = []
  report = {
    "format_version": FORMAT_VERSION,
    "passed": False,
    "started": now.isoformat(timespec="seconds"),
    "machine": _machine(),
    "checks": results,
  }

  def save() -> None:
    text = json.dumps(report, indent=1, allow_nan=False)
    files.write_text(folder / REPORT, text + "\n")

  for check in checks:
    # If a driver kills the process, the report says in which check.
    results.append({"name": check.name, "status": "unfinished"})
    save()
    results[-1] = _run_one(check)
    print(_describe(results[-1]), flush=True)
  statuses = {result["status"] for result in results}
  report["passed"] = "passed" in statuses and "failed" not in statuses
  save()
  return report


def _names_of(check: checking.Check) -> list[str]:
  """Returns `a`, `a/b` and `a/b/c` for a check named `a/b/c`."""
  parts = check.name.split("/")
  return ["/".join(parts[: count + 1]) for count in range(len(parts))]


def _run_one(check: checking.Check) -> Json:
  started, trace = time.perf_counter(), None
  with _collecting_warnings() as warnings:
    try:
      outcome = check.run()
      passed = all(measurement.passed for measurement in outcome.measurements)
      status = "passed" if passed else "failed"
    except checking.NotApplicableError as reason:
      status, outcome = "skipped", checking.Outcome(notes=[str(reason)])
    except errors.UserError as error:
      status, outcome = "failed", checking.Outcome(notes=[str(error)])
    except Exception as error:  # Whatever it is, the other checks go on.
      cause = f"{type(error).__name__}: {error}".splitlines()[0]
      status, outcome = "failed", checking.Outcome(notes=[cause])
      trace = traceback.format_exc()
  return {
    "name": check.name,
    "status": status,
    "seconds": round(time.perf_counter() - started, 1),
    "measurements": [
      {
        "name": measurement.name,
        "value": _finite_or_none(measurement.value),
        "limit": _finite_or_none(measurement.limit),
        "passed": measurement.passed,
      }
      for measurement in outcome.measurements
    ],
    "notes": [*outcome.notes, *dict.fromkeys(warnings)],
    "traceback": trace,
  }


def _finite_or_none(value: float) -> float | None:
  return float(value) if math.isfinite(value) else None


def _describe(result: Json) -> str:
  lines = []
  for measurement in result["measurements"]:
    value, limit = measurement["value"], measurement["limit"]
    text = f"{measurement['name']}: "
    text += "not a number" if value is None else f"{value:.3g}"
    if limit is not None:
      verdict = "limit" if measurement["passed"] else "OVER the limit of"
      text += f" ({verdict} {limit:g})"
    lines.append(text)
  details = textwrap.indent("\n".join(lines + result["notes"]), " " * _INDENT)
  heading = f"{_LABELS[result['status']]:<{_INDENT}}{result['name']}"
  return f"{heading}\n{details}"


@contextlib.contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
  """Keeps the library's warnings for the report, and hides its progress."""
  warnings: list[str] = []

  class Collector(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
      warnings.append(f"Warning: {record.getMessage()}")

  log = logging.getLogger("vlatrace_jax")
  handlers, level = log.handlers, log.level
  log.handlers = [Collector()]
  log.setLevel(logging.WARNING)
  try:
    yield warnings
  finally:
    log.handlers = handlers
    log.setLevel(level)


def _machine() -> Json:
  try:
    found = jax.local_devices()
    kinds = [device.device_kind for device in found]
    backend = found[0].client.platform_version
  except (RuntimeError, AssertionError):  # The check of devices says why.
    kinds, backend = [], None
  return {
    "platform": platform.platform(),
    "cores": host.cores(),
    "devices": kinds,
    "backend": backend,
    "versions": host.versions(),
    "variables": {
      name: os.environ[name] for name in _VARIABLES if name in os.environ
    },
  }

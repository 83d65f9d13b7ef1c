"""Checks this machine's results against stored ones, and measures its speed.

It needs no download. It exits with status 1 if a check fails, and writes
selftest.json, which belongs in any bug report.
"""

import collections
import sys

from absl import flags

from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags
from vlatrace_jax.system import files


def _define(values: flags.FlagValues) -> None:
  flags.DEFINE_list(
    "checks",
    None,
    "Any of devices, attention, policies, cka, tabletop, renderer, physics and "
    "speed, or part of one, such as physics/warp. By default all.",
    flag_values=values,
  )
  flags.DEFINE_string(
    "output_dir",
    "runs/selftest",
    "The folder for selftest.json.",
    flag_values=values,
  )
  common_flags.define_roots(values)


def _main(values: flags.FlagValues) -> int:
  from vlatrace_jax.experiments.selftests import checking
  from vlatrace_jax.experiments.selftests import running
  from vlatrace_jax.system import compilation

  options = checking.Options(values.libero_root, values.robosuite_root)
  checks = running.choose(values.checks, options)
  folder = files.user_path("output_dir", values.output_dir)
  files.make_folder("output_dir", folder)
  compilation.keep_programs()
  report = running.run(checks, folder)

  names = collections.defaultdict(list)
  for result in report["checks"]:
    names[result["status"]].append(result["name"])
  counts = [
    f"{len(names[status])} {status}"
    for status in ("passed", "failed", "skipped")
  ]
  print(f"\n{', '.join(counts)}.")
  if names["failed"]:
    print(f"Do not trust results that rely on: {', '.join(names['failed'])}.")
  elif not names["passed"]:
    print("None of these checks applies to this machine.")
  print(f"Report: {folder / running.REPORT}")
  return 0 if report["passed"] else 1


COMMAND = command.Command("selftest", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))

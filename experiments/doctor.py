"""Checks devices, a rendered frame and LIBERO's files, and names each fix.

With --checkpoint or --suite, it checks your own policy or suite instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
import sys
import textwrap
from typing import TYPE_CHECKING, Any

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags

if TYPE_CHECKING:
  from vlatrace_jax.experiments import checkup

_SUITE_FLAGS = ("env_seed", "action_width")
_MACHINE_FLAGS = ("libero_root", "robosuite_root", "frame")


def _define(values: flags.FlagValues) -> None:
  common_flags.define_roots(values)
  flags.DEFINE_string(
    "frame",
    None,
    "A PNG file to save the rendered frame as.",
    flag_values=values,
  )
  common_flags.define_policy(values)
  values["checkpoint"].help = "A policy to check, such as module:factory."
  flags.DEFINE_string(
    "suite",
    None,
    "A suite to check, such as module:factory.",
    flag_values=values,
  )
  counts = {
    "env_seed": "Which set of its starts.",
    "action_width": "Values in its actions. By default the policy's, else 7.",
  }
  for name, text in counts.items():
    flags.DEFINE_integer(name, None, text, flag_values=values)


def _main(values: flags.FlagValues) -> int:
  from vlatrace_jax.experiments import checkup

  _refuse_unused_flags(values)
  if values.checkpoint or values.suite:
    findings = _examine_plugins(values)
  else:
    findings = checkup.examine(
      libero_root=values.libero_root,
      robosuite_root=values.robosuite_root,
      frame=values.frame,
    )
  problems = 0
  for finding in findings:
    problems += not finding.ok
    first, _, rest = finding.text.partition("\n")
    print(f"{'ok' if finding.ok else 'PROBLEM':<8}{finding.subject}: {first}")
    if rest:
      print(textwrap.indent(rest, " " * 8))
  print(f"\nProblems: {problems}." if problems else "\nReady.")
  return 1 if problems else 0


def _refuse_unused_flags(values: flags.FlagValues) -> None:
  for name in command.typed(values).keys() - {"checkpoint", "suite"}:
    if name in _MACHINE_FLAGS:
      if (values.checkpoint and not values.suite) or (
        values.suite and name == "frame"
      ):
        raise errors.UserError(
          f"--{name} is for checking this machine. Leave it out, or leave out "
          "--checkpoint and --suite."
        )
    else:
      needed = "suite" if name in _SUITE_FLAGS else "checkpoint"
      if not values[needed].value:
        raise errors.UserError(f"--{name} needs --{needed}.")


def _examine_plugins(values: flags.FlagValues) -> Iterator[checkup.Finding]:
  from vlatrace_jax import conformance
  from vlatrace_jax.experiments import checkup
  from vlatrace_jax.plugins import problems
  from vlatrace_jax.system import compilation

  compilation.keep_programs()
  openers: dict[str, Callable[[], Any]] = {
    "checkpoint": lambda: common_flags.load_policy(values),
    "suite": lambda: common_flags.load_suites(values, [values.suite])[0],
  }
  opened: dict[str, Any] = {}
  found: list[problems.Problem] = []
  for flag, opener in openers.items():
    try:
      opened[flag] = opener() if values[flag].value else None
    except problems.RefusalError as error:
      found += error.problems
  policy, suite = map(opened.get, openers)
  if suite and "checkpoint" not in opened and not values.action_width:
    fault = "It is not checked, since only the policy tells what actions are."
    fix = "Fix the policy, or give --action_width."
    suite, found = None, [*found, problems.Problem("suite", fault, fix)]
  if policy is not None or suite is not None:
    found += conformance.check(policy, suite, action_width=values.action_width)
  for subject, fault, fix in found:
    yield checkup.Finding(subject, False, f"{fault}\n{fix}")
  for flag in openers if not found else ():
    if values[flag].value:
      yield checkup.Finding(str(values[flag].value), True, "passed every check")


COMMAND = command.Command("doctor", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))

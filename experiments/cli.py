"""The `vlatrace` program, which hands over to one of its commands."""

from collections.abc import Sequence
import importlib
import sys

import vlatrace_jax
from vlatrace_jax import errors
from vlatrace_jax.experiments import sweeping
from vlatrace_jax.probes import registry

COMMANDS = {
  "trace": "Runs the whole evidence chain, and writes its report.",
  "eval": "Measures success by task, and says how episodes fail.",
  "compare": "Tests whether checkpoints differ.",
  "cka": "Compares checkpoints' representations, with noise floors.",
  "knockout": "Sweeps attention knockouts, and reports success rates.",
  "screen": "Ranks knockouts open-loop, without rollouts.",
  "patch": "Maps which layers, tokens and heads carry a difference.",
  "linear_probe": "Reads the simulator's variables out of hidden states.",
  "localize": "Measures where the action queries look.",
  "mask": "Hides the target, the robot or the background.",
  "edit": "Edits instructions and layouts.",
  "perturb": "Perturbs the scene, the images or the words, by degrees.",
  "counterfactual": "Runs LIBERO-CF's test, with its controls.",
  "serve": "Serves a policy to CALVIN, SimplerEnv, RoboTwin or LIBERO.",
  "report": "Rebuilds reports, and sets runs side by side.",
  "replay": "Films a stored episode.",
  "merge": "Joins the run folders of shards.",
  "train": "Trains a small model, on the tabletop or in LIBERO.",
  "download": "Fetches LIBERO's files.",
  "settle": "Records a suite's starts with the original LIBERO.",
  "agreement": "Checks that a policy scores the same in the original LIBERO.",
  "doctor": "Checks devices, rendering and files.",
  "selftest": "Checks this machine's results, and measures its speed.",
  "benchmark": "Measures speed and memory.",
}


def main(arguments: Sequence[str] | None = None) -> int:
  """Runs a command line, and returns its exit status."""
  name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
  if name in ("-h", "--help", "help"):
    print("Usage: vlatrace COMMAND [flags], or vlatrace COMMAND --help\n")
    for word, job in _all_commands().items():
      print(f"  {word:<15} {job}")
    return 0
  if name == "--version":
    print(vlatrace_jax.__version__)
    return 0
  if name in COMMANDS:
    module = importlib.import_module(f"vlatrace_jax.experiments.{name}")
    return module.COMMAND.run(rest)
  if name in registry.PROBES:
    return sweeping.command_for(name).run(rest)
  error = errors.unknown("command", name, _all_commands())
  print(f"vlatrace: {error}", file=sys.stderr)
  return 2


def _all_commands() -> dict[str, str]:
  """Returns `COMMANDS`, and the probes that have no module here."""
  return COMMANDS | {
    name: f"Runs the {name} probe."
    for name in registry.PROBES
    if name not in COMMANDS
  }


if __name__ == "__main__":
  sys.exit(main())

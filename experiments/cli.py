"""The `vlatrace` program, which hands over to one of its commands."""

from collections.abc import Sequence
import importlib
import sys

import vlatrace_jax
from vlatrace_jax import errors

COMMANDS = {
  "trace": "Runs the whole evidence chain, and writes its report.",
  "cka": "Compares checkpoints' representations, with noise floors.",
  "knockout": "Sweeps attention knockouts, and reports success rates.",
  "screen": "Ranks knockouts open-loop, without rollouts.",
  "localize": "Measures where the action queries look.",
  "mask": "Hides the target, the robot or the background.",
  "edit": "Edits instructions and layouts.",
  "counterfactual": "Runs LIBERO-CF's test, with controls and guidance.",
  "serve": "Serves a policy to CALVIN, SimplerEnv, RoboTwin or LIBERO.",
  "report": "Rebuilds reports, and sets runs side by side.",
  "merge": "Joins the run folders of shards.",
  "train": "Trains a small model on the tabletop.",
  "download": "Fetches LIBERO's files.",
  "settle": "Records a suite's starts with the original LIBERO.",
  "doctor": "Checks devices, rendering and files.",
  "benchmark": "Measures speed and memory.",
}


def main(arguments: Sequence[str] | None = None) -> int:
  """Runs a command line, and returns its exit status."""
  name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
  if name in ("-h", "--help", "help"):
    print("Usage: vlatrace COMMAND [flags], or vlatrace COMMAND --help\n")
    print("\n".join(f"  {word:<15} {job}" for word, job in COMMANDS.items()))
    return 0
  if name == "--version":
    print(vlatrace_jax.__version__)
    return 0
  if name not in COMMANDS:
    print(
      f"vlatrace: {errors.unknown('command', name, COMMANDS)}", file=sys.stderr
    )
    return 2
  module = importlib.import_module(f"vlatrace_jax.experiments.{name}")
  return module.COMMAND.run(rest)


if __name__ == "__main__":
  sys.exit(main())

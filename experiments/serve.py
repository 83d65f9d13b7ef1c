"""Serves a policy, with its intervention, to a simulator elsewhere.

With --protocol=openpi it answers openpi's client under one condition. With
--protocol=vla-eval it works through a sweep as the benchmark's episodes arrive,
and records them in a run folder.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from typing import TYPE_CHECKING

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags
from vlatrace_jax.experiments import sweeping
from vlatrace_jax.serving import adapters
from vlatrace_jax.system import files
from vlatrace_jax.system import limits

if TYPE_CHECKING:
  from vlatrace_jax import policy as policy_lib
  from vlatrace_jax.serving import adapter as adapter_lib
  from vlatrace_jax.serving import server as server_lib

_PROTOCOLS = ("openpi", "vla-eval")
_SWEEP_FLAGS = ("windows", "heads", "tasks", "trials", "max_steps", "env_seed")
_Flag = command.Flag
_FLAGS = {
  "protocol": _Flag(str, "openpi or vla-eval.", default="openpi"),
  "host": _Flag(
    str, "Where to listen. 0.0.0.0 is everywhere.", default="127.0.0.1"
  ),
  "port": _Flag(int, "0 takes any that is free.", default=8000),
  "api_key": _Flag(
    str,
    "What clients must send. By default $VLATRACE_API_KEY, which other users "
    "of the machine cannot read, and without that none.",
  ),
  "max_message_mb": _Flag(int, "The largest message that is read.", default=32),
  "suite": _Flag(
    str,
    f"One of {', '.join(adapters.SUITES)}. With openpi, by default any of "
    "LIBERO's.",
  ),
  "conditions": _Flag(
    list,
    "As `vlatrace knockout --help` lists them, except those that change the "
    "scene or wait for a grasp. openpi serves one.",
    default="baseline",
  ),
  "windows": _Flag(
    list, "all, and odd widths to try at each layer.", default="all"
  ),
  "heads": _Flag(list, "all, and heads to try one at a time.", default="all"),
  "tasks": _Flag(list, "Task numbers, such as 0,2-4. By default all."),
  "trials": _Flag(
    int,
    "Starts for each task. By default 20 in LIBERO, 24 in SimplerEnv, 100 in "
    "RoboTwin, and CALVIN's 1,000 chains.",
  ),
  "max_steps": _Flag(
    int,
    "When an episode, or a subtask of CALVIN, fails. By default as in the "
    "family's published evaluation.",
  ),
  "edits": _Flag(
    str, "A CSV or JSONL list of instruction edits. By default Table 5's."
  ),
  "guide_checkpoint": _Flag(
    str, "The checkpoint that guidance_va runs without language."
  ),
  "stop_early": _Flag(float, "Refused: a client chooses its own episodes."),
  "env_seed": _Flag(int, "Which set of starts, in LIBERO and RoboTwin."),
  "seed": _Flag(int, "Decides the policy's noise.", default=0),
  "policy_batch_size": _Flag(
    int,
    "Requests in one call of the policy, on each device. By default it suits "
    "the model and the device.",
  ),
  "output_dir": _Flag(str, "The run folder, for vla-eval."),
  "record_attention": _Flag(
    bool,
    "With openpi, adds attention to each reply. With vla-eval, localizes it.",
    default=False,
  ),
}


def _define(values: flags.FlagValues) -> None:
  command.define(values, _FLAGS)
  common_flags.define_policy(values)
  command.define(values, sweeping.ATTENTION_FLAGS)


def _main(values: flags.FlagValues) -> int:
  _check(values)

  from vlatrace_jax.interventions import edit_lists
  from vlatrace_jax.runs import opening
  from vlatrace_jax.serving import client_files
  from vlatrace_jax.serving import server as server_lib
  from vlatrace_jax.storage import store
  from vlatrace_jax.system import compilation

  server_lib.check(values.conditions, values.windows, values.heads)
  if values.edits is not None:
    edit_lists.read_or_built_in(values.edits)
  options = server_lib.Options(
    host=values.host,
    port=values.port,
    api_key=values.api_key or os.environ.get(client_files.KEY_VARIABLE),
    max_message_mb=values.max_message_mb,
    seed=values.seed,
    policy_batch_size=values.policy_batch_size,
    attention=sweeping.read_attention(values)
    if values.record_attention
    else None,
  )
  sweeps = values.protocol == "vla-eval"
  stored = {}
  if sweeps:
    stored = store.read_settings(
      files.user_path("output_dir", values.output_dir)
    )
  adapter = adapters.adapt(
    common_flags.load_policy(values, dtype=stored.get("dtype")),
    values.suite or adapters.ANY_LIBERO,
    max_steps=values.max_steps,
    env_seed=values.env_seed,
  )
  guide = None
  if values.guide_checkpoint is not None:
    guide = opening.open_checkpoint(
      values.guide_checkpoint,
      common_flags.policy_options(values),
      {"dtype": stored.get("dtype")},
    )
  compilation.keep_programs()
  if sweeps:
    return _sweep(values, adapter, options, guide)
  (condition,) = values.conditions
  with server_lib.openpi(
    adapter, condition, options, edits=values.edits, guide=guide
  ) as server:
    print(f"Serving {condition} at {server.address}. Ctrl-C ends.", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
      server.wait()
  return 0


def _check(values: flags.FlagValues) -> None:
  if values.protocol not in _PROTOCOLS:
    raise errors.unknown("--protocol", values.protocol, _PROTOCOLS)
  typed = command.typed(values)
  if values.protocol == "vla-eval":
    command.require(values, "suite", "output_dir")
    if values.suite not in adapters.SUITES:
      raise errors.unknown("suite", values.suite, adapters.SUITES)
  elif len(values.conditions) > 1:
    raise errors.UserError(
      "openpi's protocol has no episodes, so it serves one condition. Name "
      "one, or use --protocol=vla-eval."
    )
  elif unused := [name for name in _SWEEP_FLAGS if name in typed]:
    raise errors.UserError(
      f"--{unused[0]} is for a sweep, and openpi's protocol has no episodes. "
      "Name layers as in gen_no_image@14w3, or use --protocol=vla-eval."
    )
  elif values.output_dir:
    print(
      "Warning: openpi's protocol has no outcomes, so nothing is written to "
      "--output_dir.",
      file=sys.stderr,
    )
  unused = [name for name in sweeping.ATTENTION_FLAGS if name in typed]
  if unused and not values.record_attention:
    raise errors.UserError(f"--{unused[0]} needs --record_attention.")
  suite = values.suite or adapters.ANY_LIBERO
  adapters.check(suite, values.max_steps, values.env_seed)
  errors.check_count("port", values.port, least=0, most=65535)
  if values.stop_early is not None:
    raise errors.UserError(
      "--stop_early cannot be served, since the client chooses which episodes "
      "run, and in what order. Leave it out, and fix --trials beforehand."
    )
  for name in ("trials", "policy_batch_size", "max_message_mb"):
    if name in typed:
      limits.check(name, typed[name])
  common_flags.tasks(values)


def _sweep(
  values: flags.FlagValues,
  adapter: adapter_lib.Adapter,
  options: server_lib.Options,
  guide: policy_lib.Policy | None,
) -> int:
  from vlatrace_jax.serving import server as server_lib

  with server_lib.vla_eval(
    adapter,
    options,
    conditions=values.conditions,
    output_dir=values.output_dir,
    windows=values.windows,
    heads=values.heads,
    tasks=common_flags.tasks(values),
    trials=values.trials,
    edits=values.edits,
    guide=guide,
    flags={
      name: value
      for name, value in values.flag_values_dict().items()
      if name != "api_key"
    },
  ) as server:
    if config := server.client_config:
      home, file = shlex.quote(str(config.parent)), shlex.quote(str(config))
      print(
        f"Serving at {server.address}. In the simulator's environment, run:\n"
        f"  PYTHONPATH={home}:$PYTHONPATH vla-eval run --config {file}",
        flush=True,
      )
    server.wait()
  assert server.results is not None
  return sweeping.print_results(
    server.results, ["knockouts", "masks", "edits", "interventions", "chains"]
  )


COMMAND = command.Command("serve", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))

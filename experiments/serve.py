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
from vlatrace_jax.experiments import localize
from vlatrace_jax.experiments import sweeping
from vlatrace_jax.serving import adapters

if TYPE_CHECKING:
  from vlatrace_jax.serving import adapter as adapter_lib
  from vlatrace_jax.serving import server as server_lib

_PROTOCOLS = ("openpi", "vla-eval")
_OF_SWEEPS = ("windows", "heads", "tasks", "trials", "max_steps", "env_seed")
_OF_ATTENTION = (
  *("layers", "attention_heads", "denoising_steps"),
  *("camera", "patch_rule", "views"),
)
_LISTS, _COUNTS = flags.DEFINE_list, flags.DEFINE_integer
_STRINGS = flags.DEFINE_string
_FLAGS = {
  "protocol": (_STRINGS, "openpi", "openpi or vla-eval."),
  "host": (_STRINGS, "127.0.0.1", "Where to listen. 0.0.0.0 is everywhere."),
  "port": (_COUNTS, 8000, "0 takes any that is free."),
  "api_key": (
    *(_STRINGS, None),
    "What clients must send. By default $VLATRACE_API_KEY, which other users "
    "of the machine cannot read, and without that none.",
  ),
  "max_message_mb": (_COUNTS, 32, "The largest message that is read."),
  "suite": (
    *(_STRINGS, None),
    f"One of {', '.join(adapters.SUITES)}. With openpi, by default any of "
    "LIBERO's.",
  ),
  "conditions": (
    *(_LISTS, "baseline"),
    "Knockouts, masks, controls and guidance, as `vlatrace knockout --help` "
    "lists them. openpi serves one.",
  ),
  "windows": (_LISTS, "all", "all, and odd widths to try at each layer."),
  "heads": (_LISTS, "all", "all, and heads to try one at a time."),
  "tasks": (_LISTS, None, "Task numbers, such as 0,2-4. By default all."),
  "trials": (
    *(_COUNTS, None),
    "Starts for each task. By default 20 in LIBERO, 24 in SimplerEnv, 100 in "
    "RoboTwin, and CALVIN's 1,000 chains.",
  ),
  "max_steps": (
    *(_COUNTS, None),
    "When an episode, or a subtask of CALVIN, fails. By default as in the "
    "family's published evaluation.",
  ),
  "env_seed": (_COUNTS, None, "Which set of starts, in LIBERO and RoboTwin."),
  "seed": (_COUNTS, 0, "Decides the policy's noise."),
  "policy_batch_size": (
    *(_COUNTS, None),
    "Requests in one call of the policy, on each device. By default it suits "
    "the model and the device.",
  ),
  "output_dir": (_STRINGS, None, "The run folder, for vla-eval."),
  "record_attention": (
    *(flags.DEFINE_boolean, False),
    "With openpi, adds attention to each reply. With vla-eval, localizes it.",
  ),
}


def _define(values: flags.FlagValues) -> None:
  for name, (add, default, text) in _FLAGS.items():
    add(name, default, text, flag_values=values)  # type: ignore[operator]
  common_flags.define_policy(values)
  localize.define_attention(values)
  del values.earlier_checkpoint


def _main(values: flags.FlagValues) -> int:
  _check(values)

  from vlatrace_jax import sweep
  from vlatrace_jax.serving import client_files
  from vlatrace_jax.serving import server as server_lib
  from vlatrace_jax.system import compilation

  server_lib.check(values.conditions, values.windows, values.heads)
  options = server_lib.Options(
    values.host,
    values.port,
    values.api_key or os.environ.get(client_files.KEY_VARIABLE),
    values.max_message_mb,
    values.seed,
    values.policy_batch_size,
    localize.attention(values) if values.record_attention else None,
  )
  sweeps = values.protocol == "vla-eval"
  stored = sweep.stored_settings(values.output_dir) if sweeps else {}
  adapter = adapters.adapt(
    common_flags.load_policy(values, dtype=stored.get("dtype")),
    values.suite or adapters.ANY_LIBERO,
    max_steps=values.max_steps,
    env_seed=values.env_seed,
  )
  compilation.keep_programs()
  if sweeps:
    return _sweep(values, adapter, options)
  (condition,) = values.conditions
  with server_lib.openpi(adapter, condition, options) as server:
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
  elif unused := [it for it in _OF_SWEEPS if it in typed]:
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
  unused = [it for it in _OF_ATTENTION if it in typed]
  if unused and not values.record_attention:
    raise errors.UserError(f"--{unused[0]} needs --record_attention.")
  suite = values.suite or adapters.ANY_LIBERO
  adapters.check(suite, values.max_steps, values.env_seed)
  errors.check_count("port", values.port, least=0, most=65535)
  common_flags.tasks(values)


def _sweep(
  values: flags.FlagValues,
  adapter: adapter_lib.Adapter,
  options: server_lib.Options,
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
    flags={
      k: v for k, v in values.flag_values_dict().items() if k != "api_key"
    },
  ) as server:
    if config := server.client_config:
      home, file = (shlex.quote(str(it)) for it in (config.parent, config))
      print(
        f"Serving at {server.address}. In the simulator's environment, run:\n"
        f"  PYTHONPATH={home}:$PYTHONPATH vla-eval run --config {file}",
        flush=True,
      )
    server.wait()
  assert server.results is not None
  return sweeping.finish(server.results, "knockouts", "masks", "chains")


COMMAND = command.Command("serve", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))

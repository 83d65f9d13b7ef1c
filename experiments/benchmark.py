"""Measures speed and memory, as ratios to other ways of doing the same work.

The default parts take up to an hour and 16 GB on two cores.
Without --checkpoint, the LIBERO part runs a small π0.5 with random weights.
The gpu_plan part needs no GPU. Unless JAX's CUDA plugin is installed, it first
downloads that (600 MB) into the cache folder.
"""

from collections.abc import Callable
import functools
import importlib
import pathlib
import sys
import tempfile

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags
from vlatrace_jax.system import files

_PROBES = (
  "attention",
  "libero_attention",
  "trace",
  "report",
  "screen",
  "ablation",
)
_PLANNED = ("pi05", "pi0", "openvla", "openvla_oft", "xvla", "smolvla")
# The module and the function of each part that yields its lines.
_IN_LINES = {
  "batched": ("sweeps", "batched"),
  "scaling": ("sweeps", "scaling"),
  "repeats": ("sweeps", "repeats"),
  "serve": ("serving", "lines"),
  **{name: ("probes", name) for name in _PROBES},
}


def _define(values: flags.FlagValues) -> None:
  flags.DEFINE_list(
    "parts",
    "libero,batched,padded,scaling",
    "Any of libero, batched, padded, scaling, repeats, serve, tabletop, "
    "tabletop_memory, cka, attention, libero_attention, trace, report, screen, "
    "ablation, sampling, gpu_plan, host, "
    "and for a family at full size full_size (π0.5), "
    "full_size_openvla and full_size_xvla. Those write random weights, need up "
    "to 16 GB of disk and 20 GB of memory, and run in bfloat16 unless --dtype "
    "is given.",
    flag_values=values,
  )
  flags.DEFINE_string(
    "ckatorch_python",
    None,
    "An interpreter that has ckatorch, for the cka part to compare with.",
    flag_values=values,
  )
  flags.DEFINE_list(
    "data",
    None,
    "LeRobot datasets of different sizes, for the sampling part to compare.",
    flag_values=values,
  )
  flags.DEFINE_list(
    "families",
    ",".join(_PLANNED),
    "Those that the gpu_plan part compiles.",
    flag_values=values,
  )
  flags.DEFINE_string(
    "output_dir",
    "runs/gpu_plan",
    "Where the gpu_plan part writes FAMILY.hlo, the program for an H100.",
    flag_values=values,
  )
  common_flags.define_policy(values)
  common_flags.define_roots(values)
  common_flags.define_original(values)


def _libero(values: flags.FlagValues) -> None:
  from vlatrace_jax.envs.libero import catalog
  from vlatrace_jax.envs.libero import suite as suite_lib
  from vlatrace_jax.envs.libero.original import launcher
  from vlatrace_jax.experiments.benchmarks import libero_speed
  from vlatrace_jax.models.pi05 import synthetic
  from vlatrace_jax.runs import opening
  from vlatrace_jax.runtime import acting

  suite = suite_lib.Suite(
    "libero_spatial",
    7,
    libero_root=values.libero_root,
    robosuite_root=values.robosuite_root,
  )
  with tempfile.TemporaryDirectory() as name:
    checkpoint, defaults = values.checkpoint, {}
    if checkpoint is None:
      synthetic.write(
        pathlib.Path(name), synthetic.SMALL, catalog.all_instructions()
      )
      checkpoint, defaults = name, {"openpi_config": "pi05_libero"}
    options = common_flags.policy_options(values)
    policy = opening.open_checkpoint(checkpoint, options, defaults)
    suite.check_ready([libero_speed.TASK], policy.description.cameras)
    python = launcher.find_python(values.original_python)
    print(
      f"{suite.name} task {libero_speed.TASK}: CPU time for a control step, "
      f"the median of {libero_speed.REPEATS}. The policy, on our side only, is "
      f"{values.checkpoint or 'a small random one'}.",
      flush=True,
    )
    replan = policy.description.replan_steps
    rows = {
      f"two cameras, replanning every {replan} steps": (
        libero_speed.with_cameras(python, suite, policy)
      ),
      "no cameras": libero_speed.without_cameras(python, suite),
    }
    profile = libero_speed.profile(suite, acting.Actor(policy), "auto")
  print(f"{'':<40}{'original':>12}{'ours':>12}{'ratio':>8}")
  for label, (original, ours) in rows.items():
    print(
      f"{label:<40}{1000 * original:>9.1f} ms{1000 * ours:>9.1f} ms"
      f"{original / ours:>7.1f}x"
    )
  print(profile.describe(), flush=True)


def _host(values: flags.FlagValues) -> None:
  from vlatrace_jax import envs
  from vlatrace_jax.experiments.benchmarks import feeding

  suite = envs.load("libero_spatial", **common_flags.suite_options(values))
  suite.check_ready([feeding.TASK], cameras=["main"])
  for line in feeding.lines(suite):
    print(line, flush=True)


def _tabletop(_: flags.FlagValues) -> None:
  from vlatrace_jax.experiments.benchmarks import process
  from vlatrace_jax.experiments.benchmarks import tabletop

  print("A sweep of pi05-tiny, in a fresh process with no cache.", flush=True)
  cost = process.run_fresh(tabletop.time_sweep)
  print(
    f"{cost.episodes} episodes ({cost.steps} steps) on {cost.physics}: "
    f"{cost.seconds:.0f} s, {cost.peak_bytes / 1e9:.2f} GB of host memory."
  )


def _tabletop_memory(_: flags.FlagValues) -> None:
  from vlatrace_jax.experiments.benchmarks import process
  from vlatrace_jax.experiments.benchmarks import tabletop

  total = tabletop.SOAK_EPISODES
  print(
    f"{total} episodes of pi05-tiny on mjx, {tabletop.SLOTS} at once.",
    flush=True,
  )
  soak = process.run_fresh(tabletop.soak)
  print(f"Up to {soak.max_steps} steps each, in {soak.seconds:.0f} s.")
  print(f"{'episodes ended':<16}{'host':>10}{'accelerator':>14}")
  rows = [
    next(
      sample
      for sample in soak.samples
      if sample.episodes >= fifths * total // 5
    )
    for fifths in range(1, 6)
  ]
  peak = ("peak", soak.peak_host_bytes, soak.peak_device_bytes)
  for label, host, device in [*rows, peak]:
    print(f"{label:<16}{host / 1e9:>7.2f} GB{device / 1e9:>11.2f} GB")
  print(f"The host's last to first: {rows[-1][1] / rows[0][1]:.2f}x")


def _sampling(values: flags.FlagValues) -> None:
  from vlatrace_jax.experiments.benchmarks import sampling

  print(*sampling.lines(values.data), sep="\n")


def _gpu_plan(values: flags.FlagValues) -> None:
  from vlatrace_jax.experiments.benchmarks import gpu_compiler

  folder = files.user_path("output_dir", values.output_dir)
  print(
    "Full-size policies in bfloat16, as XLA plans them with its own attention. "
    "Nothing is run.\nThe batch is the default of a run on that card, and "
    "working memory grows about in proportion to it.",
    flush=True,
  )
  gpu_compiler.run(
    "vlatrace_jax.experiments.benchmarks.gpu_plan",
    [str(folder), *dict.fromkeys(values.families)],
  )
  print(f"The programs for the H100 are in {folder}.")


def _check_gpu_plan(values: flags.FlagValues) -> None:
  for family in values.families:
    if family not in _PLANNED:
      raise errors.unknown("family", family, _PLANNED)
  folder = files.user_path("output_dir", values.output_dir)
  files.check_folder("output_dir", folder)


def _full_size(family: str, values: flags.FlagValues) -> None:
  from vlatrace_jax import precision
  from vlatrace_jax.experiments.benchmarks import full_size

  dtype = precision.choose(values.dtype or "bfloat16")
  print(
    f"Full-size {family} in {dtype}, from random weights on disk.",
    flush=True,
  )
  cost = full_size.measure(family, dtype)
  print(f"peak host memory  {cost.peak_bytes / 1e9:.2f} GB")
  print(f"arithmetic        {cost.flops / 1e12:.2f} TFLOP a call")
  print(f"loading           {cost.load_seconds:.0f} s")
  print(f"a call            {cost.call_seconds:.1f} s")


def _padded(values: flags.FlagValues) -> None:
  from vlatrace_jax import precision
  from vlatrace_jax.experiments.benchmarks import padding

  for line in padding.lines(precision.choose(values.dtype)):
    print(line, flush=True)


def _cka(values: flags.FlagValues) -> None:
  from vlatrace_jax.experiments.benchmarks import cka_speed
  from vlatrace_jax.experiments.benchmarks import process

  print(f"CKA of [layers, samples, width] = {cka_speed.SHAPE}.", flush=True)
  formula, ours, peer, difference = cka_speed.measure(
    peer_python=values.ckatorch_python
  )
  print(f"ours {ours:.2f} s; NumPy {formula:.1f} s, {formula / ours:.0f}x")
  if peer is not None:
    print(f"ckatorch {peer:.2f} s, {peer / ours:.1f}x")
  print(f"Results differ by {difference:.0e} at most.")
  few, many = process.run_fresh(cka_speed.accumulate, 10)
  print(
    f"The accumulator's peak memory: {few / 1e9:.2f} GB after 400 samples, "
    f"{many / 1e9:.2f} GB after 4,000: {many / few:.2f}x."
  )


def _print_lines(module: str, function: str, _: flags.FlagValues) -> None:
  found = importlib.import_module(
    f"vlatrace_jax.experiments.benchmarks.{module}"
  )
  for line in getattr(found, function)():
    print(line, flush=True)


def _main(values: flags.FlagValues) -> int:
  parts: dict[str, Callable[[flags.FlagValues], None]] = {
    "libero": _libero,
    "tabletop": _tabletop,
    "tabletop_memory": _tabletop_memory,
    "cka": _cka,
    "padded": _padded,
    "sampling": _sampling,
    "gpu_plan": _gpu_plan,
    "host": _host,
    **{
      name: functools.partial(_print_lines, module, function)
      for name, (module, function) in _IN_LINES.items()
    },
    "full_size": functools.partial(_full_size, "pi05"),
    "full_size_openvla": functools.partial(_full_size, "openvla"),
    "full_size_xvla": functools.partial(_full_size, "xvla"),
  }
  for name in values.parts:
    if name not in parts:
      raise errors.unknown("benchmark part", name, parts)
  used = {"parts"}
  if any(name.startswith(("full_size", "padded")) for name in values.parts):
    used.add("dtype")
  if "cka" in values.parts:
    used.add("ckatorch_python")
  if "sampling" in values.parts:
    used.add("data")
    if not values.data:
      raise errors.UserError("--parts=sampling needs --data=SMALL,LARGE.")
  if "host" in values.parts:
    used |= {"libero_root", "robosuite_root"}
  if "gpu_plan" in values.parts:
    used |= {"families", "output_dir"}
    _check_gpu_plan(values)
  unused = command.typed(values).keys() - used
  if "libero" in values.parts:  # It takes every flag of a policy and a suite.
    unused &= {"families", "output_dir"}
  if unused:
    raise errors.UserError(f"--{min(unused)} applies to none of these --parts.")
  for name in dict.fromkeys(values.parts):
    parts[name](values)
  return 0


COMMAND = command.Command("benchmark", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))

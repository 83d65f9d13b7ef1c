"""Joins the processes of a command that was started on several hosts."""

import os
import re

from absl import flags

from vlatrace_jax import errors

_AUTO = "auto"
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_WEEK = 7 * 24 * 3600


def define(values: flags.FlagValues) -> None:
  """Adds the flags, which are named as in `jax.distributed.initialize`."""
  flags.DEFINE_string(
    "coordinator_address",
    None,
    "HOST:PORT of process 0, to share the episodes among several hosts; or "
    "auto, on a TPU slice or under srun or mpirun.",
    flag_values=values,
  )
  flags.DEFINE_integer(
    "num_processes", None, "How many processes there are.", flag_values=values
  )
  flags.DEFINE_integer(
    "process_id", None, "Which one this is, from 0.", flag_values=values
  )


def join(values: flags.FlagValues) -> None:
  """Waits for the other processes, if there are any. Call it before JAX."""
  address = values.coordinator_address
  count, number = values.num_processes, values.process_id
  if address in (None, _AUTO) and (count, number) != (None, None):
    raise errors.UserError(
      "--num_processes and --process_id need --coordinator_address=HOST:PORT. "
      "For processes that start independently, use --shard=I/N."
    )
  if address is None:
    return
  given = {} if address == _AUTO else _explicit(address, count, number)
  # Hosts compile at different times, so they cannot share out the autotuning.
  others = os.environ.get("XLA_FLAGS", "")
  os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {others}"

  import jax

  # It would swallow the SIGTERM that ends a run tidily.
  jax.config.update("jax_enable_preemption_service", False)
  try:
    jax.distributed.initialize(**given, shutdown_timeout_seconds=_WEEK)
  except (ValueError, RuntimeError) as error:
    raise errors.UserError(
      f"--coordinator_address={address} joined no cluster: "
      f"{str(error).splitlines()[0]} Give HOST:PORT, --num_processes and "
      "--process_id, or use --shard=I/N."
    ) from None
  # Once the devices are known the hosts exchange nothing, and parting lets each
  # outlive the others. A TPU slice holds together until its last host is done.
  if jax.default_backend() != "tpu":
    jax.distributed.shutdown()


def _explicit(address: str, count: int | None, number: int | None) -> dict:
  match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", address)
  if not match or not 0 < int(match[2]) < 2**16:
    raise errors.UserError(
      f"--coordinator_address={address} is not valid; use HOST:PORT, such as "
      f"node0:8476, or {_AUTO}."
    )
  if count is None or number is None:
    raise errors.UserError(
      f"--coordinator_address={address} needs --num_processes and --process_id."
    )
  errors.check_count("--num_processes", count)
  errors.check_count("--process_id", number, least=0, most=count - 1)
  return {
    "coordinator_address": address,
    "coordinator_bind_address": address if match[1] in _LOOPBACK else None,
    "num_processes": count,
    "process_id": number,
    # Detection would ask cloud metadata servers.
    "cluster_detection_method": "deactivate",
  }

"""What XLA plans for each family's batch program at full size, on two GPUs.

Nothing is run, and no weight is drawn. `gpu_compiler.run` starts this module,
with an output folder and some families as its arguments.
"""

from collections.abc import Callable, Sequence
import dataclasses
import functools
import pathlib
import sys
import time
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies
import numpy as np

from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.experiments.benchmarks import random_policies
from vlatrace_jax.interventions import building
from vlatrace_jax.models.openvla import network as openvla
from vlatrace_jax.models.openvla import oft
from vlatrace_jax.models.openvla import synthetic as openvla_sizes
from vlatrace_jax.models.pi05 import network as pi05
from vlatrace_jax.models.pi05 import pi0_network
from vlatrace_jax.models.smolvla import synthetic as smolvla_sizes
from vlatrace_jax.models.xvla import synthetic as xvla_sizes
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.system import files

# Each takes a precision and `shapes_only`. All are set up as for LIBERO.
POLICIES: dict[str, Callable[..., policy_lib.Policy]] = {
  "pi05": functools.partial(random_policies.pi05, pi05.FULL_SIZE),
  "pi0": functools.partial(
    random_policies.pi05, pi0_network.Config(**vars(pi05.FULL_SIZE)), horizon=50
  ),
  "openvla": functools.partial(
    random_policies.openvla,
    openvla.Config(openvla_sizes.FULL_SIZE, pieces=32_000),
  ),
  "openvla_oft": functools.partial(
    random_policies.openvla,
    oft.Config(
      openvla_sizes.FULL_SIZE, horizon=8, action_width=7, state_width=8
    ),
  ),
  "xvla": functools.partial(
    random_policies.xvla, xvla_sizes.FULL_SIZE, image_size=224, horizon=30
  ),
  "smolvla": functools.partial(
    random_policies.smolvla, smolvla_sizes.FULL_SIZE
  ),
}
# It is padded to the same length as each of LIBERO's with the real tokenizers.
_INSTRUCTION = "put the bowl on the plate"
# XLA takes at most this much of a GPU, unless XLA_PYTHON_CLIENT_MEM_FRACTION
# says otherwise. Of what the weights leave, a run gives its program the second.
_XLA_SHARE, _RUN_SHARE = 0.75, 0.7


@dataclasses.dataclass(frozen=True)
class Card:
  """What the compiler asks a GPU about itself."""

  name: str
  capability: str
  memory_bytes: int
  bytes_a_second: int
  cache_bytes: int
  cores: int
  gigahertz: float
  threads_per_core: int
  shared_bytes_per_core: int

  def device(self) -> Any:
    """Returns a device that can be compiled for, but not run on."""
    description = f"""
      gpu_device_info {{
        cuda_compute_capability {{ {self.capability} }}
        device_memory_size: {self.memory_bytes}
        memory_bandwidth: {self.bytes_a_second}
        l2_cache_size: {self.cache_bytes}
        core_count: {self.cores}
        clock_rate_ghz: {self.gigahertz}
        threads_per_core_limit: {self.threads_per_core}
        shared_memory_per_core: {self.shared_bytes_per_core}
        shared_memory_per_block_optin: {self.shared_bytes_per_core - 1024}
        shared_memory_per_block: 49152
        threads_per_block_limit: 1024
        threads_per_warp: 32
        fpus_per_core: 128
        registers_per_core_limit: 65536
        registers_per_block_limit: 65536
        block_dim_limit_x: 2147483647
        block_dim_limit_y: 65535
        block_dim_limit_z: 65535
      }}
      platform_name: "CUDA"
      dnn_version_info {{ major: 9 minor: 10 }}
      device_description_str: "NVIDIA {self.name}"
    """
    return topologies.get_topology_desc(
      self.name, "cuda", target_config=description, topology="1x1x1"
    ).devices[0]


H100 = Card(
  name="H100 80GB",
  capability="major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES",
  memory_bytes=84_942_979_072,
  bytes_a_second=3_352_320_000_000,
  cache_bytes=50 * 2**20,
  cores=132,
  gigahertz=1.98,
  threads_per_core=2048,
  shared_bytes_per_core=228 * 1024,
)
RTX_4090 = Card(
  name="RTX 4090 24GB",
  capability="major: 8 minor: 9",
  memory_bytes=24 * 2**30,
  bytes_a_second=1_008_000_000_000,
  cache_bytes=72 * 2**20,
  cores=128,
  gigahertz=2.52,
  threads_per_core=1536,
  shared_bytes_per_core=100 * 1024,
)


class Plan(NamedTuple):
  """One compiled program.

  Attributes:
    rows: Its batch size.
    weight_bytes: The weights that it reads, and its inputs.
    working_bytes: Its intermediate arrays at their peak, and its results.
    seconds: The time to trace and compile it.
    text: Its kernels, as HLO.
  """

  rows: int
  weight_bytes: int
  working_bytes: int
  seconds: float
  text: str


def compile_for(card: Card, actor: acting.Actor, rows: int) -> Plan:
  """Compiles the program that runs a batch of frames under knockouts."""
  there = jax.sharding.SingleDeviceSharding(card.device())

  def placed(leaf: Any, *batch: int) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    return jax.ShapeDtypeStruct((*batch, *leaf.shape), dtype, sharding=there)

  weights = jax.tree.map(placed, actor.weights)
  row = actor.row(_query(actor.description))
  batch = jax.tree.map(lambda leaf: placed(np.asarray(leaf), rows), row)
  started = time.perf_counter()
  compiled = actor.program.lower(weights, *batch).compile()
  seconds, memory = time.perf_counter() - started, compiled.memory_analysis()
  return Plan(
    rows=rows,
    weight_bytes=memory.argument_size_in_bytes,
    working_bytes=memory.temp_size_in_bytes + memory.output_size_in_bytes,
    seconds=seconds,
    text=compiled.as_text(),
  )


def fit(card: Card, actor: acting.Actor, larger: Plan | None = None) -> Plan:
  """Halves the default batch until it fits a card, as a run would.

  Args:
    card: The GPU, with nothing else on it.
    actor: The policy's.
    larger: A plan for another card, which spares compiling hopeless sizes.

  Returns:
    The plan of the batch that a run would take.
  """

  def room(plan: Plan) -> float:
    free = _XLA_SHARE * card.memory_bytes - plan.weight_bytes
    return _RUN_SHARE * free

  rows = actor.batch_size
  if larger is not None:
    bytes_a_row = larger.working_bytes / larger.rows
    while rows > 1 and rows * bytes_a_row > 1.25 * room(larger):
      rows //= 2
  plan = compile_for(card, actor, rows)
  while plan.rows > 1 and plan.working_bytes > room(plan):
    plan = compile_for(card, actor, plan.rows // 2)
  return plan


def main(folder: pathlib.Path, families: Sequence[str]) -> None:
  """Prints a line for each family and card, and writes the H100's programs."""
  _print("family", "card", "batch", "weights", "working", "total", "compiling")
  # Batch sizes and loops over rows are chosen by the kind of device.
  with mock.patch.object(jax, "default_backend", return_value="gpu"):
    for family in families:
      actor = acting.Actor(POLICIES[family]("bfloat16", shapes_only=True))
      plan = fit(H100, actor)
      files.write_text(folder / f"{family}.hlo", plan.text)
      _print_plan(family, H100, plan)
      _print_plan(family, RTX_4090, fit(RTX_4090, actor, larger=plan))


def _query(described: policy_lib.Description) -> querying.Query:
  images = np.zeros((len(described.cameras), 256, 256, 3), np.uint8)
  return querying.Query(
    frame=observations.Frame.from_stacked(
      instruction=_INSTRUCTION,
      cameras=described.cameras,
      images=images,
      state=np.zeros(8),
    ),
    condition=building.parse("gen_no_image@0", described.stack),
    noise_seed=querying.noise_seed(0, "", 0, 0, 0),
  )


def _print_plan(family: str, card: Card, plan: Plan) -> None:
  sizes = [plan.weight_bytes, plan.working_bytes]
  gigabytes = [f"{size / 1e9:.2f} GB" for size in (*sizes, sum(sizes))]
  _print(family, card.name, str(plan.rows), *gigabytes, f"{plan.seconds:.0f} s")


def _print(family: str, card: str, *figures: str) -> None:
  right = "".join(f"{figure:>11}" for figure in figures)
  print(f"{family:<13}{card:<14}{right}", flush=True)


if __name__ == "__main__":
  main(pathlib.Path(sys.argv[1]), sys.argv[2:])

"""What the host spends on a policy call in LIBERO, if the device takes no time.

One thread hands batches to the device, so its time for a call limits how fast
any accelerator can go.
"""

from collections.abc import Iterator
import contextlib
import dataclasses
import pathlib
import tempfile
import time
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from vlatrace_jax import env
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.interventions import building
from vlatrace_jax.models import decoder
from vlatrace_jax.models import vit
from vlatrace_jax.models.openvla import synthetic as openvla
from vlatrace_jax.models.pi05 import synthetic as pi05
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import rollout

TASK = 0
FAMILIES = ("pi05", "openvla")
# Three batches, as on an accelerator.
SLOTS, BATCH = 96, 32
CALLS = 3  # In each episode.

# Only the size of its images matters, which is that of the released models.
_VISION = vit.Config(depth=1, width=8, heads=1, mlp_width=8, patch=14, grid=16)
_LANGUAGE = decoder.Config(
  depth=2, width=128, heads=1, key_heads=1, head_width=128, mlp_width=8
)
_SLOW_DESCENT = np.array([0.05, -0.05, -0.2, 0.01, 0.01, 0.01, 0.0], np.float32)


class Cost(NamedTuple):
  """CPU seconds for one episode's call, without the rendering processes.

  Attributes:
    feeding: On the thread that runs the rollout.
    elsewhere: On all other threads: physics, the controller and images.
  """

  feeding: float
  elsewhere: float


def lines(suite: env.Suite) -> Iterator[str]:
  """Measures each of `FAMILIES`."""
  yield (
    f"{suite.name} task {TASK} on mujoco, {SLOTS} episodes in batches of "
    f"{BATCH}, with a device that answers at once. CPU time for a policy call:"
  )
  yield f"{'':<10}{'feeding thread':>16}{'other threads':>16}"
  for family in FAMILIES:
    with tempfile.TemporaryDirectory() as folder:
      options = write_checkpoint(family, pathlib.Path(folder))
      policy = policy_lib.for_suite(models.load(folder, **options), suite.name)
      cost = measure(suite, answering_at_once(policy))
    yield (
      f"{family:<10}{1000 * cost.feeding:>13.2f} ms"
      f"{1000 * cost.elsewhere:>13.2f} ms"
    )


def write_checkpoint(family: str, folder: pathlib.Path) -> dict[str, Any]:
  """Writes a model that is small but for its images. Returns its options."""
  sentences = catalog.all_instructions()
  if family == "pi05":
    config = dataclasses.replace(pi05.SMALL, vision=_VISION)
    pi05.write(folder, config, sentences)
    return {"openpi_config": "pi05_libero"}
  full = openvla.FULL_SIZE
  narrow: dict[str, Any] = {"depth": 1, "width": 16, "mlp_width": 8}
  backbone = dataclasses.replace(
    full,
    dino=dataclasses.replace(full.dino, **narrow),
    siglip=dataclasses.replace(full.siglip, **narrow),
    language=_LANGUAGE,
    vocabulary=576,
  )
  openvla.write(folder, backbone, sentences, unnorm_key="libero_spatial")
  return {}


def answering_at_once(policy: Any) -> Any:
  """Replaces a policy's network with a constant, and keeps all else."""
  horizon = max(1, policy.description.noise_shape[0])
  chunk = jnp.tile(_SLOW_DESCENT, (horizon, 1))
  policy.encode = lambda *_: (None, {})
  policy.decode = lambda *_: (chunk, {})
  return policy


def measure(
  suite: env.Suite,
  policy: policy_lib.Policy,
  *,
  slots: int = SLOTS,
  batch: int = BATCH,
) -> Cost:
  """Runs an episode of `CALLS` calls in each slot."""
  actor, replan = acting.Actor(policy, batch), policy.description.replan_steps
  baseline = building.parse("baseline", policy.description.stack)
  episodes = [
    rollout.Episode(baseline, TASK, slot % suite.trials(TASK))
    for slot in range(slots)
  ]
  environment = suite.open([TASK], physics="mujoco", slots=slots)

  def count_calls(episodes: list[rollout.Episode], calls: int) -> int:
    rounds = rollout.run(
      actor, suite, environment, episodes, seed=0, max_steps=calls * replan
    )
    steps = [result.steps for finished, _ in rounds for result in finished]
    return sum(-(-count // replan) for count in steps)

  with contextlib.closing(environment):
    count_calls(episodes[:1], calls=1)  # Compiles, and starts the renderers.
    thread, process = time.thread_time(), time.process_time()
    calls = count_calls(episodes, CALLS)
    thread, process = time.thread_time() - thread, time.process_time() - process
  return Cost(feeding=thread / calls, elsewhere=(process - thread) / calls)

"""What batching gains when many clients share one server."""

import asyncio
from collections.abc import Iterator
import logging
import time
from typing import NamedTuple

import jax
import numpy as np
from websockets.asyncio import client

from vlatrace_jax import models
from vlatrace_jax.serving import adapter as adapter_lib
from vlatrace_jax.serving import adapters
from vlatrace_jax.serving import server as server_lib
from vlatrace_jax.serving import wire

CLIENTS = 32

_REQUESTS, _ROUNDS = 20, 3


class _Cost(NamedTuple):
  """The cost of one request. CPU time is the server's alone."""

  seconds: float
  cpu_seconds: float
  mean_batch: float


def lines() -> Iterator[str]:
  """Yields the cost of a request alone and in batches, and their ratio."""
  log = logging.getLogger("vlatrace_jax.serving.adapters")
  log.disabled = True  # It would warn that this model cannot play LIBERO.
  try:
    adapter = adapters.adapt(models.load())
  finally:
    log.disabled = False
  alone, batched = (_measure(adapter, size) for size in (1, CLIENTS))
  yield (
    f"Serving {models.DEFAULT} to {CLIENTS} openpi clients on loopback, on "
    f"{jax.local_devices()[0].device_kind} (best of {_ROUNDS} rounds):"
  )
  for name, cost in [("one at a time", alone), ("batched", batched)]:
    yield (
      f"  {name}: {1 / cost.seconds:.0f} requests a second, "
      f"{1000 * cost.cpu_seconds:.2f} ms of CPU each, {cost.mean_batch:.1f} in "
      "a call"
    )
  yield (
    f"  gain from batching: {alone.seconds / batched.seconds:.2f}x in "
    f"throughput, {alone.cpu_seconds / batched.cpu_seconds:.2f}x in CPU time"
  )


def _measure(adapter: adapter_lib.Adapter, batch_size: int) -> _Cost:
  side = adapter.policy.description.direct_image_size or 224
  image = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
  request = {
    "observation/image": image,
    "observation/wrist_image": image,
    "observation/state": np.zeros(8),
    "prompt": "put the ball on the plate",
  }
  frame = wire.pack(request, byte_keys=True)
  options = server_lib.Options(port=0, policy_batch_size=batch_size)
  with server_lib.openpi(adapter, options=options) as server:
    times = [asyncio.run(_round(server.address, frame)) for _ in range(_ROUNDS)]
  seconds, cpu_seconds = np.min(times, axis=0) / (CLIENTS * _REQUESTS)
  return _Cost(seconds, cpu_seconds, server.mean_batch)


async def _round(address: str, frame: bytes) -> np.ndarray:
  """Runs all clients in this thread, so that its time can be left out."""

  async def ask(connection: client.ClientConnection, times: int) -> None:
    for _ in range(times):
      await connection.send(frame)
      if isinstance(reply := await connection.recv(), str):
        raise RuntimeError(reply)

  def clocks() -> np.ndarray:
    cpu = time.process_time() - time.thread_time()
    return np.array([time.perf_counter(), cpu])

  connections = []
  for _ in range(CLIENTS):
    connections.append(await client.connect(address, proxy=None))
    await connections[-1].recv()
  await asyncio.gather(*(ask(connection, 1) for connection in connections))
  started = clocks()
  await asyncio.gather(
    *(ask(connection, _REQUESTS) for connection in connections)
  )
  spent = clocks() - started
  await asyncio.gather(*(connection.close() for connection in connections))
  return spent

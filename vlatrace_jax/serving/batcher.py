"""Joins the requests of many clients into calls of the policy."""

from concurrent import futures
import contextlib
import queue
import threading
import time

import numpy as np

from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying

# A call costs the same however full it is, so a request waits a little for
# others: this share of the last call's time, up to a limit.
_WAIT_SHARE = 0.5
_LONGEST_WAIT_SECONDS = 0.05

_Request = tuple[querying.Query, futures.Future]


class Batcher:
  """A thread that alone calls an actor.

  Attributes:
    actor: The policy.
    clients: How many are connected, and so worth waiting for.
    calls: How often it has called the policy.
    requests: For how many requests.
  """

  def __init__(self, actor: acting.Actor):
    self.actor = actor
    self.clients = self.calls = self.requests = 0
    self._waiting: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
    self._thread = threading.Thread(target=self._work, daemon=True)
    self._thread.start()

  def act(self, query: querying.Query) -> np.ndarray:
    """Waits for a query's chunk. Any thread may call it."""
    _ = (
      query.shown
    )  # Change the frame on the client's thread, not the policy's.
    answer: futures.Future[np.ndarray] = futures.Future()
    self._waiting.put((query, answer))
    return answer.result()

  def close(self) -> None:
    """Ends the thread, once nobody can ask any more."""
    self._waiting.put(None)
    self._thread.join()

  def _work(self) -> None:
    wait = 0.0
    while first := self._waiting.get():
      batch, due = [first], time.monotonic() + wait
      room = self.actor.batch_size * len(self.actor.devices)
      with contextlib.suppress(queue.Empty):
        while len(batch) < room:
          left = due - time.monotonic() if len(batch) < self.clients else 0
          request = self._waiting.get(timeout=max(left, 0))
          assert request is not None
          batch.append(request)
      started = time.monotonic()
      self._answer(batch)
      wait = min(
        _WAIT_SHARE * (time.monotonic() - started), _LONGEST_WAIT_SECONDS
      )

  def _answer(self, batch: list[_Request]) -> None:
    try:
      chunks = self.actor.act([query for query, _ in batch])
    except Exception as error:
      if len(batch) == 1:
        batch[0][1].set_exception(error)
      else:  # One client's fault must not reach the others.
        for request in batch:
          self._answer([request])
      return
    self.calls += 1
    self.requests += len(batch)
    for (_, answer), chunk in zip(batch, chunks, strict=True):
      answer.set_result(np.asarray(chunk))

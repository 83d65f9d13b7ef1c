"""vla-eval's protocol: episodes, an action at a time, and their outcomes."""

import logging
import time
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.serving import batcher as batcher_lib
from vlatrace_jax.serving import episode as episode_lib
from vlatrace_jax.serving import ledger as ledger_lib
from vlatrace_jax.serving import sockets
from vlatrace_jax.serving import wire

VERSION = 1

_TYPES = ("hello", "episode_start", "observation", "episode_end")

_log = logging.getLogger(__name__)


class Session:
  """Implements `sockets.Session`."""

  def __init__(self, batcher: batcher_lib.Batcher, ledger: ledger_lib.Ledger):
    self._batcher, self._ledger = batcher, ledger
    self._episode: episode_lib.Episode | None = None
    self._why_no_episode = "No episode is under way. Send episode_start first."
    self._sequence = 0

  def greeting(self) -> None:
    """Returns nothing: the client speaks first."""

  def answer(self, packed: bytes | str) -> bytes | None:
    """Replies to a hello or an observation. The client awaits no others."""
    message = wire.unpack(packed)
    self._sequence, kind = message.count("seq"), message.text("type")
    if kind not in _TYPES:
      raise errors.unknown("message type", kind[:80], _TYPES)
    if kind == "hello":
      return self._pack("hello", self._hello(message.inner("payload")))
    if kind == "observation":
      if self._episode is None:
        raise errors.UserError(self._why_no_episode)
      return self._pack("action", self._episode.act(message.inner("payload")))
    try:
      (self._start if kind == "episode_start" else self._end)(message)
    except errors.UserError as error:
      # A reply now would be taken for that of the next observation.
      _log.warning("Refused an %s: %s", kind, error)
      self._abort(f"malformed {kind}")
      self._why_no_episode = str(error)
    except Exception as error:
      self._why_no_episode = sockets.log_failure(error)
      if episode := self._episode:  # The fault is not the client's.
        self._episode = None
        episode.abort(None)
    return None

  def refusal(self, reason: str) -> bytes:
    """Returns an error, at which the client gives its episode up."""
    if self._episode and not self._episode.steps:
      self._abort(None)  # It can be run once the client is fixed.
    self._abort("request refused")
    return self._pack("error", {"error": reason})

  def close(self, *, left: bool) -> None:
    """Ends an episode under way. One that the server cuts short is not kept."""
    self._abort("client disconnected" if left else None)

  def _hello(self, payload: wire.Fields) -> dict[str, Any]:
    if payload.get("protocol_version") not in (None, VERSION):
      raise errors.UserError(
        f"This server speaks version {VERSION} of vla-eval's protocol, as "
        "vla-eval 0.8 does. Install that."
      )
    return {
      "protocol_version": VERSION,
      "model_server": "vlatrace",
      "observation_params": self._ledger.adapter.client_parameters(),
    }

  def _start(self, message: wire.Fields) -> None:
    self._abort("client gave the episode up")
    payload = message.inner("payload")
    if payload.get("mode") == "live":
      raise errors.UserError(
        "In live mode an outcome depends on the server's speed. Use mode: sync."
      )
    task = payload.inner("task")
    claim = self._ledger.claim(
      self._ledger.adapter.identify(task),
      task.text("condition") if "condition" in task else None,
    )
    self._episode = episode_lib.Episode(self._batcher, self._ledger, claim)

  def _end(self, message: wire.Fields) -> None:
    if self._episode:
      self._episode.end(message.inner("payload"))
      self._episode = None

  def _abort(self, cause: str | None) -> None:
    if episode := self._episode:
      self._episode = None
      self._why_no_episode = (
        "The episode has ended in an error. Start the next."
      )
      episode.abort(cause)

  def _pack(self, kind: str, payload: dict[str, Any]) -> bytes:
    return wire.pack(
      {
        "type": kind,
        "payload": payload,
        "seq": self._sequence,
        "timestamp": time.time(),
      }
    )

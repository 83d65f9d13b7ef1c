"""The listening socket: who is let in, and a thread for each client."""

from collections.abc import Callable
import contextlib
import hmac
import http
import ipaddress
import logging
import socket
import threading
import time
from typing import Protocol

import websockets
from websockets import headers
from websockets.sync import server as websocket

from vlatrace_jax import errors
from vlatrace_jax.serving import batcher as batcher_lib
from vlatrace_jax.system import limits

_log = logging.getLogger(__name__)
# The library logs a traceback for every port scan and health probe.
_SILENT = logging.Logger("silent", logging.CRITICAL)


class Session(Protocol):
  """One client's side of a protocol."""

  def greeting(self) -> bytes | None:
    """Returns what is sent before the client has spoken."""

  def answer(self, packed: bytes | str) -> bytes | None:
    """Returns the reply to a message, or raises why there is none."""

  def refusal(self, reason: str) -> bytes | str:
    """Returns what tells the client that its message was refused."""

  def close(self, *, left: bool) -> None:
    """Ends the session, which the client has `left` or the server ends."""


class Listener:
  """Holds a port from the start, and lets clients in once it is opened.

  Attributes:
    port: The one that it holds.
    address: What clients connect to.
  """

  def __init__(
    self, host: str, port: int, api_key: str | None, max_message_mb: int
  ):
    errors.check_count("port", port, least=0, most=65535)
    self._max_message_bytes = (
      limits.check("max_message_mb", max_message_mb) * 2**20
    )
    self._key, self._lock = api_key, threading.Lock()
    self._server: websocket.Server | None = None
    self._closing, self._last_change = False, time.monotonic()
    self._socket = _bind(host, port)
    bound, self.port = self._socket.getsockname()[:2]
    ip_address = ipaddress.ip_address(bound)
    name = f"[{bound}]" if ip_address.version == 6 else bound
    name = socket.gethostname() if ip_address.is_unspecified else name
    self.address = f"ws://{name}:{self.port}"
    if not (ip_address.is_loopback or api_key):
      _log.warning(
        "Anyone who can reach %s can use the policy and add episodes. Set "
        "--api_key.",
        self.address,
      )

  def open(
    self, new_session: Callable[[], Session], batcher: batcher_lib.Batcher
  ) -> None:
    """Starts to listen."""
    self._new_session, self._batcher = new_session, batcher
    self._socket.listen(socket.SOMAXCONN)
    self._server = websocket.serve(
      self._serve_or_log,
      sock=self._socket,
      process_request=self._authorize,
      compression=None,
      max_size=self._max_message_bytes,
      max_queue=2,
      ping_interval=None,  # A client cannot answer while its simulator runs.
      close_timeout=2,
      server_header=None,
      logger=_SILENT,
    )
    threading.Thread(target=self._server.serve_forever, daemon=True).start()

  def idle_seconds(self) -> float:
    """Returns for how long no client has been connected."""
    return 0 if self._batcher.clients else time.monotonic() - self._last_change

  def close(self) -> None:
    """Sends all clients away, and frees the port."""
    self._closing = True
    if self._server:
      self._server.shutdown()
    self._socket.close()

  def _authorize(
    self, connection: websocket.ServerConnection, request: websockets.Request
  ) -> websockets.Response | None:
    if request.path == "/healthz":
      return connection.respond(http.HTTPStatus.OK, "OK\n")
    given = map(_key_in, request.headers.get_all("Authorization"))
    if not self._key or any(
      hmac.compare_digest(key.encode(errors="replace"), self._key.encode())
      for key in given
    ):
      return None
    _log.warning("Refused a client whose API key is missing or wrong.")
    return connection.respond(
      http.HTTPStatus.UNAUTHORIZED,
      "The API key is missing or wrong. Send the server's as 'Authorization: "
      "Api-Key KEY', or in the address, as in ws://any:KEY@host:port.\n",
    )

  def _serve_or_log(self, connection: websocket.ServerConnection) -> None:
    try:
      self._serve_client(connection)
    except Exception as error:  # The library's own log is silenced.
      connection.close(websockets.CloseCode.INTERNAL_ERROR, log_failure(error))

  def _serve_client(self, connection: websocket.ServerConnection) -> None:
    session = self._new_session()
    self._count_clients(1)
    try:
      if greeting := session.greeting():
        connection.send(greeting)
      for packed in connection:
        if reply := _reply(session, packed):
          connection.send(reply)
    except websockets.ConnectionClosed as closed:
      if (
        closed.sent and closed.sent.code == websockets.CloseCode.MESSAGE_TOO_BIG
      ):
        _log.warning("Refused a message beyond --max_message_mb: %s", closed)
    finally:
      try:
        session.close(left=not self._closing)
      finally:
        self._count_clients(-1)

  def _count_clients(self, change: int) -> None:
    with self._lock:
      self._last_change = time.monotonic()
      self._batcher.clients += change


def log_failure(error: Exception) -> str:
  """Logs a fault of the server's own, and returns what a client is told."""
  _log.error("A request failed in the server.", exc_info=error)
  return f"The server failed with {type(error).__name__}. Its log has more."


def _reply(session: Session, packed: bytes | str) -> bytes | str | None:
  try:
    return session.answer(packed)
  except errors.UserError as error:
    _log.warning("Refused a request: %s", error)
    return session.refusal(str(error))
  except Exception as error:  # The other clients carry on.
    return session.refusal(log_failure(error))


def _key_in(authorization: str) -> str:
  scheme, _, key = authorization.partition(" ")
  if scheme.lower() == "api-key":
    return key
  # vla-eval sends no headers of its own, but passes on an address's password.
  with contextlib.suppress(websockets.InvalidHeader, UnicodeError):
    return headers.parse_authorization_basic(authorization)[1]
  return ""


def _bind(host: str, port: int) -> socket.socket:
  bound_socket = socket.socket(
    socket.AF_INET6 if ":" in host else socket.AF_INET
  )
  bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
  # Notices a client whose machine has gone, in place of pings.
  bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
  if hasattr(socket, "TCP_KEEPIDLE"):
    bound_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
  try:
    bound_socket.bind((host, port))
  except OSError as error:
    bound_socket.close()
    raise errors.UserError(
      f"Cannot listen on {host}:{port} ({error.strerror}). Choose another "
      "--host or --port; --port=0 takes any that is free."
    ) from None
  return bound_socket

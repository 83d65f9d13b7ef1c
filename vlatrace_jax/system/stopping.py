"""Makes SIGTERM end a command: tidily if it can, and promptly in any case."""

from collections.abc import Iterator
import contextlib
import os
import signal
import socket
import threading
import time

import psutil

STATUS = 130
MESSAGE = "\nStopped. Run the same command again to go on."

# Schedulers follow SIGTERM with SIGKILL, Docker after ten seconds.
_SECONDS_TO_TIDY_UP = 7.0


@contextlib.contextmanager
def on_sigterm() -> Iterator[None]:
  """Turns SIGTERM into `KeyboardInterrupt`, and ends the process soon after.

  Python runs a handler only between the main thread's instructions, so never
  during a compilation, and tidying up may wait for something that is stuck. So
  a thread watches the time. Ending abruptly loses nothing that was stored.

  Yields:
    Nothing. Outside the main thread, signals are left alone.
  """
  if threading.current_thread() is not threading.main_thread():
    yield
    return
  children = _Children()

  def interrupt(*_: object) -> None:
    children.note()
    raise KeyboardInterrupt

  # Python writes each signal's number here at once, whatever is running.
  reader, writer = socket.socketpair()
  writer.setblocking(False)
  threading.Thread(target=_watch, args=(reader, children), daemon=True).start()
  previous_handler = signal.signal(signal.SIGTERM, interrupt)
  previous_writer = signal.set_wakeup_fd(writer.fileno())
  try:
    yield
  finally:
    signal.set_wakeup_fd(previous_writer)
    signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
    writer.close()
    children.kill()


class _Children:
  """The processes that a command had started when it was told to stop."""

  def __init__(self) -> None:
    self._earlier = set(psutil.Process().children(recursive=True))
    self._noted: list[psutil.Process] = []

  def note(self) -> None:
    # Once a child has ended, its own children could no longer be found.
    self._noted += (
      set(psutil.Process().children(recursive=True)) - self._earlier
    )

  def kill(self) -> None:
    for process in self._noted:
      with contextlib.suppress(psutil.Error):  # Most have ended by now.
        process.kill()


def _watch(signals: socket.socket, children: _Children) -> None:
  with signals:
    while (number := signals.recv(1)) != bytes([signal.SIGTERM]):
      if not number:  # The command has ended.
        return
  try:
    children.note()
    time.sleep(_SECONDS_TO_TIDY_UP)
    children.note()
    children.kill()
    # Not through `sys.stderr`, whose lock the main thread may hold.
    os.write(2, f"{MESSAGE}\n".encode())
  finally:
    os._exit(STATUS)

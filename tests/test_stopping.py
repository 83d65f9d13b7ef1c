"""SIGTERM ends a command and its children, whatever it is doing."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests import clients
from vlatrace_jax.system import stopping

_COMMAND = """
import hashlib, subprocess, sys, threading, time
from vlatrace_jax.experiments import command
from vlatrace_jax.system import stopping
doing = sys.argv[1]
stopping._SECONDS_TO_TIDY_UP = 600 if doing == "waiting" else 0.2

def main(values):
  shell = subprocess.Popen(
    ["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE, text=True
  )
  if doing == "stuck at exit":
    threading.Thread(target=time.sleep, args=(600,)).start()
  try:
    print(shell.pid, shell.stdout.readline().strip(), flush=True)
    if doing == "native code":  # Like a compilation, it runs no handler.
      hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
    time.sleep(600)
  finally:
    print("tidying up", flush=True)
    shell.kill()  # Its own child lives on.
    if doing == "stuck tidying up":
      time.sleep(600)

sys.exit(command.Command("wait", "", lambda _: None, main).run([]))
"""


def has_ended(process):
  try:
    return process.status() == psutil.STATUS_ZOMBIE
  except psutil.NoSuchProcess:
    return True


@pytest.mark.parametrize(
  "doing", ["waiting", "native code", "stuck tidying up", "stuck at exit"]
)
def test_sigterm_leaves_no_process(doing):
  line = [sys.executable, "-c", _COMMAND, doing]
  with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as command:
    try:
      ids = map(int, command.stdout.readline().split())
      children = list(map(psutil.Process, ids))
      assert len(children) == 2
      if doing == "native code":
        watched = psutil.Process(command.pid)
        before = watched.cpu_times().user
        clients.until(lambda: watched.cpu_times().user > before + 0.05)
      command.terminate()
      assert command.wait(60) == stopping.STATUS
    finally:
      command.kill()
    clients.until(lambda: all(map(has_ended, children)))
    if doing in ("waiting", "native code"):
      assert ("tidying up" in command.stdout.read()) == (doing == "waiting")


def test_a_command_gives_the_signal_back():
  before = signal.getsignal(signal.SIGTERM)
  with stopping.on_sigterm():
    assert signal.getsignal(signal.SIGTERM) is not before
  assert signal.getsignal(signal.SIGTERM) is before

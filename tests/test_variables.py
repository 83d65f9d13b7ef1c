import os
import pathlib
import re
from unittest import mock

import pytest

from vlatrace_jax.system import variables


def test_only_what_changed_is_restored(monkeypatch):
  monkeypatch.setenv("CHANGED", "old")
  monkeypatch.setenv("REMOVED", "old")
  before = dict(os.environ)
  put, unset = mock.Mock(wraps=os.putenv), mock.Mock(wraps=os.unsetenv)
  with pytest.raises(ZeroDivisionError), variables.restored():
    os.environ.update(CHANGED="new", ADDED="new")
    del os.environ["REMOVED"]
    monkeypatch.setattr(os, "putenv", put)
    monkeypatch.setattr(os, "unsetenv", unset)
    raise ZeroDivisionError
  assert dict(os.environ) == before
  written = {call.args[0] for call in put.call_args_list}
  assert written == {b"CHANGED", b"REMOVED"}
  unset.assert_called_once_with(b"ADDED")


def test_no_code_clears_the_environment():
  root = pathlib.Path(__file__).parents[1]
  clearing = re.compile(r"environ\.clear\(|patch\.dict\(\s*.?os\.environ")
  assert not [
    file
    for folder in ("envs", "experiments", "models", "tests", "vlatrace_jax")
    for file in (root / folder).rglob("*.py")
    if clearing.search(file.read_text(encoding="utf-8"))
  ]

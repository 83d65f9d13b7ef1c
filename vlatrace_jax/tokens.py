"""What each token of a sequence is for."""

import enum


class Role(enum.IntEnum):
  """What a token is. Add new roles at the end, and never renumber one."""

  PADDING = 0
  BOS = 1
  MAIN_IMAGE = 2
  WRIST_IMAGE = 3
  TEMPLATE = 4
  INSTRUCTION = 5
  NEWLINE = 6  # The prompt's last token, whatever its text.
  PROPRIO = 7
  SOFT_PROMPT = 8
  READOUT = 9
  ACTION = 10
  EMPTY_IMAGE = 11  # A missing camera that is attended to all the same.


IMAGE = frozenset({Role.MAIN_IMAGE, Role.WRIST_IMAGE, Role.EMPTY_IMAGE})
STRUCTURE = frozenset({Role.BOS, Role.TEMPLATE, Role.NEWLINE})
TEXT = STRUCTURE | {Role.INSTRUCTION}
OF_CAMERA = {"main": Role.MAIN_IMAGE, "wrist": Role.WRIST_IMAGE}

"""Our class for the real RoboTwin, where `solve_robotwin` finds it."""

import solve_robotwin
from vlatrace_client import robotwin


class RoboTwin(robotwin.RoboTwin):
  def __init__(self, **given):
    super().__init__(**solve_robotwin.ON_A_CPU, **given)

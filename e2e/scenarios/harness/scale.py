"""How much the scenarios that repeat themselves do."""

import os

SCALE = int(os.environ.get("GPUSHARE_TEST_SCALE") or 1)
"""Multiplies their pods and rounds. At 1, all of CI fits its time on two cores."""

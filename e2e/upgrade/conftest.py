from harness.fixtures import *  # noqa: F403
from harness.grouping import *  # noqa: F403

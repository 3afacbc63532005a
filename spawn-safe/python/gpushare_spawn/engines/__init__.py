"""How much GPU memory one process may use. `defaults` gives that to engines that would take most of the card."""

from __future__ import annotations

import os
import re

CONTEXT_MIB = 640


def usable() -> tuple[int, float]:
    """What one process may allocate, in MiB and as a fraction of the card. Raises outside a share."""
    container = mib = int(os.environ["GPUSHARE_MEMORY_MIB"])
    limit = re.fullmatch(r"0=(\d+)([MG])B?", os.environ.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", ""), re.IGNORECASE)
    if limit:
        mib = min(container, int(limit[1]) * (1024 if limit[2] in "gG" else 1) - CONTEXT_MIB)
    fraction = float(os.environ["GPUSHARE_MEMORY_FRACTION"]) * mib / container
    if not (mib > 0 and 0 < fraction <= 1):
        raise ValueError("the share's variables leave no memory")
    return mib, fraction

"""Measures the control plane in the local cluster."""

import json
import sys
import traceback

from harness import Api, Namespace
from results import Results, arguments

from . import admission, busy, memory, recovery, room, scale, start

# `scale` and `busy` come last, since their pods and nodes stay.
PARTS = {
    part.__name__.rpartition(".")[2]: part.measure for part in (admission, start, room, memory, recovery, scale, busy)
}


def main() -> int:
    options = arguments(__doc__, PARTS)
    results = Results(options, "control")
    api = Api()
    for part in options.parts:
        if not results.has_time_for(part):
            continue
        try:
            results.facts[part], targets = PARTS[part](Namespace.make(api, part))
        except Exception:
            results.fail(part, traceback.format_exc())
            continue
        print(f"{part}, after {results.elapsed():.0f} s: {json.dumps(results.facts[part])}")
        results.targets += targets
        results.save()
    return results.finish()


sys.exit(main())

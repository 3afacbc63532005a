"""Restarts a forked child in a new interpreter, where CUDA can start, and only if it needs the GPU.

`children` decides, from what `analysis` says of the child's work (`pools` asks again for each task). A child whose
need is certain restarts at once. Any other runs on as a fork, with a `checkpoint`: a paused copy of itself (`spare`),
a `journal` of its queues and standard streams, and a watch for all other `effects`. If a CUDA call then fails, the
spare pickles its `state`, `reexec` loads that in a new interpreter, and the journal is replayed.
"""

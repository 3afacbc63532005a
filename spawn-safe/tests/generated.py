"""Makes programs from pieces: kinds of state, of child, of effect before the first CUDA call, and of GPU branch.

Each runs three steps in one child, and the last step may take the branch. With the argument `alone` it does the same
work in one process.
"""

import random
from typing import NamedTuple

# What the parent sets up, and what each step evaluates.
STATE = {
    "changed global": ("SCALE = 1\nSCALE = 5", "SCALE * step"),
    "counter": ("seen = []", "seen.append(step) or list(seen)"),
    "aliases": ("inner = [0]\nouter = {'inner': inner}", "inner.append(step) or list(outer['inner'])"),
    "view": ("import numpy\nflat = numpy.zeros(4)\nhead = flat[:2]", "flat.fill(step) or float(head.sum())"),
    "buffer": ("raw = bytearray(4)\nwindow = memoryview(raw)[1:]", "raw.__setitem__(1, step + 1) or window[0]"),
    "map": (
        "import numpy\nmapped = numpy.memmap('map', 'u1', 'w+', shape=4)\n"
        "AFTER.append(lambda: open('map', 'rb').read())",
        "mapped.__setitem__(step, mapped[step] + 1)",
    ),
    "hashes": (
        "HASH, WORDS = hash('text'), {str(n) for n in range(40)}\nWORDS -= {'3', '7'}\nORDER = list(WORDS)",
        "hash('text') == HASH and list(WORDS) == ORDER",
    ),
    "random numbers": ("import random\ndice = random.Random(1)", "dice.random()"),
    "lossy pickling": (
        "class Lossy:\n scale = 1\n def __reduce__(self): return Lossy, ()\nlossy = Lossy()\nlossy.scale = 5",
        "lossy.scale",
    ),
    "closure": (
        "def make(total):\n return lambda step: total.append(step) or sum(total)\nadd = make([7])",
        "add(step)",
    ),
    "NumPy's settings": ("import numpy\nnumpy.seterr(all='raise')", "numpy.geterr()['divide']"),
    "unread database": ("import sqlite3\ndatabase = sqlite3.connect(':memory:')", "step"),
    "generator": ("numbers = (n * n for n in range(9))", "next(numbers)"),
    "gzip": (
        "import gzip\npacked = gzip.open('packed', 'wt')\n"
        "AFTER.append(lambda: gzip.open('packed').read())\npacked.flush()",
        "(packed.write(str(step)), step == 2 and packed.close())",
    ),
    "ids": ("token = object()\nnames = {id(token): 'token'}", "names.get(id(token))"),
    "a library's table": ("import library\nlibrary.register('name')", "library.registered()"),
    "inside a library": ("import library\nlibrary.remember(True)", "library.recall()"),
}
NOT_CARRIED = {"generator", "gzip", "ids"}
LIBRARY = """
_flag, _names = None, []
def remember(value):
    global _flag
    _flag = value
def recall(): return _flag
def register(name): _names.append(name)
def registered(): return list(_names)
"""

# What the parent sets up, what each step does first, and what the parent reads at the end.
EFFECTS = {
    "none": ("", "pass", "''"),
    "print": ("", "print('step', step, flush=True)", "''"),
    "queue": (
        "news = mp.SimpleQueue()",
        "news.put(step)",
        "list(iter(lambda: None if news.empty() else news.get(), None))",
    ),
    "pipe": (
        "near, far = mp.Pipe()",
        "far.send(step)",
        "list(iter(lambda: near.recv() if near.poll() else None, None))",
    ),
    "new file": ("", "with open('file', 'a') as file: print(step, file=file)", "open('file').read()"),
    "open file": ("out = open('out', 'w')", "print(step, file=out, flush=True)", "open('out').read()"),
    "descriptor": ("fd = os.open('fd', os.O_CREAT | os.O_WRONLY)", "os.write(fd, b'%d' % step)", "open('fd').read()"),
    "log": (
        "import logging\nlogging.basicConfig(filename='log', level='INFO')",
        "logging.info(step)",
        "open('log').read()",
    ),
    "value": ("count = mp.Value('i')", "count.value += 1", "count.value"),
    "raw value": ("count = mp.RawValue('i')", "count.value += 1", "count.value"),
    "semaphore": ("tokens = mp.Semaphore(0)", "tokens.release()", "tokens.get_value()"),
    "socket": ("import socket\nleft, right = socket.socketpair()", "left.send(b'%d' % step)", "right.recv(99)"),
}
REPLAYED = {"none", "print", "queue", "pipe"}

CHILDREN = {
    "process": """
results, answers = mp.Pipe(False)
def run(): answers.send([work(step, TAKEN) for step in range(3)])
child = mp.Process(target=run)
child.start(), answers.close()
got = results.recv()
child.join()""",
    "server": """
requests, (results, answers) = mp.Queue(), mp.Pipe(False)
def serve():
    for step in iter(requests.get, None): answers.send(work(step, TAKEN))
child = mp.Process(target=serve, daemon=True)
child.start(), answers.close()
got = [requests.put(step) or results.recv() for step in range(3)]
requests.put(None), child.join()""",
    "pool": "with mp.Pool(1) as pool: got = [pool.apply(work, (step, TAKEN)) for step in range(3)]",
    "map": "with mp.Pool(1) as pool: got = pool.starmap(work, [(step, TAKEN) for step in range(3)], 3)",
    "executor": """
from concurrent.futures import ProcessPoolExecutor
with ProcessPoolExecutor(1) as pool: got = [pool.submit(work, step, TAKEN).result() for step in range(3)]""",
}


class Program(NamedTuple):
    state: tuple
    effect: str
    child: str
    is_known: bool
    """Whether the condition of the branch can be read from the data, or has to be computed."""
    is_taken: bool

    def text(self):
        before, effect, after = EFFECTS[self.effect]
        condition = "taken and step == 2" if self.is_known else "zlib.adler32(bytes(step * taken)) >> 16 == 2"
        child = CHILDREN[self.child].strip().replace("\n", "\n    ")
        lines = [f"import zlib\nAFTER, TAKEN = [], {self.is_taken}", before, *(STATE[each][0] for each in self.state)]
        lines += [
            "def work(step, taken):",
            f"    {effect}",
            f"    if {condition}: gpu()",
            f"    return [{', '.join(STATE[each][1] for each in self.state)}]",
            "gpu()",
            "if 'alone' in sys.argv: got = [work(step, TAKEN) for step in range(3)]",
            f"else:\n    {child}",
            f"print(got, repr({after}), [read() for read in AFTER])",
        ]
        return "\n".join(lines) + "\n"

    @property
    def has_lasting_effect(self):
        return self.effect not in REPLAYED or not {"map", "gzip"}.isdisjoint(self.state)


def program(seed):
    pick = random.Random(seed)
    state = tuple(pick.sample(sorted(STATE), 2))
    return Program(
        state, pick.choice(sorted(EFFECTS)), pick.choice(sorted(CHILDREN)), *(pick.random() < p for p in (0.4, 0.6))
    )

"""A spawned child sees what a forked one would. Each case also runs without CUDA and without us, as the reference."""

import textwrap

import pytest

# Each defines `see`, which runs in the child; `after` runs in the parent once the child has ended.
CASES = {
    "closures": """
        def make(scale):
            def factorial(n): return scale if n == 0 else n * factorial(n - 1)
            return lambda n=4, *, extra=[1]: factorial(n) + extra[0]
        see = make(2)
    """,
    "classes": """
        import abc, collections, dataclasses, enum, functools, typing
        T = typing.TypeVar("T")
        registry = []
        class Color(enum.Enum):
            RED = 1
            def shout(self): return self.name + "!"
        class Level(enum.IntFlag):
            A, B = 1, 2
        class Meta(abc.ABCMeta):
            def __init__(cls, *arguments): registry.append("meta"); super().__init__(*arguments)
        class Base(typing.Generic[T], metaclass=Meta):
            def __init_subclass__(cls): registry.append(cls.__name__)
            @property
            def size(self): return 1
            @classmethod
            def make(cls): return cls()
            @functools.cached_property
            def cached(self): return 3
        class Child(Base):
            count = 0
            @property
            def size(self): return super().size + 1
        class Slotted:
            __slots__ = ("x",)
        @dataclasses.dataclass(frozen=True)
        class Config:
            color: Color
            tags: list = dataclasses.field(default_factory=list)
        class Pair(typing.NamedTuple):
            a: int
            b: int = 2
        class Point(ctypes.Structure):
            _fields_ = [("x", ctypes.c_int), ("y", ctypes.c_double * 2)]
        class Failure(Exception): pass
        @functools.lru_cache(None)
        def twice(x): return 2 * x
        Child.count, slotted, config, pair, point = 5, Slotted(), Config(Color.RED), Pair(1), Point(4)
        slotted.x, error = 9, Failure("no")
        def see():
            class Late(Base): pass
            return (Child.make().size, Child().cached, Child.count, slotted.x, dataclasses.asdict(config), pair,
                    Pair(3), config.color is Color.RED, Color.RED.shout(), int(Level.A | Level.B), point.x,
                    twice(2), registry, isinstance(error, Failure), dataclasses.replace(config, tags=[1]))
    """,
    "classes with code of their own": """
        import abc, copyreg, enum
        class Path(str):
            def __new__(cls, name): return super().__new__(cls, "/data/" + name)
        class Multi(dict):
            def __setitem__(self, key, value): self.setdefault(key, []).append(value)
        class Counted:
            made = 0
            def __new__(cls):
                cls.made += 1
                return super().__new__(cls)
        class Failure(OSError):
            def __init__(self, code): super().__init__(code, f"bad {code}")
        class Wrapper:
            def __init__(self, inner): self.inner = inner
            def __getattr__(self, name): return getattr(self.inner, name)
        class Level(enum.Enum):
            OFF = 0
            def __init__(self, value): self._twice = 2 * value
            def __bool__(self): return False
        class Shape(abc.ABC): pass
        Shape.register(Multi), copyreg.pickle(Counted, lambda _: (int, ()))
        unread, multi = type("Square", (Shape,), {}), Multi()
        multi["key"], held = 1, [Path("a"), Counted(), Failure(2), Wrapper([1])]
        def see():
            return (multi, held[0], type(held[1]).made, str(held[2]), held[2].errno, held[3].count(1), bool(Level.OFF),
                    Level.OFF._twice, isinstance(multi, Shape), Shape.__subclasses__())
    """,
    "aliases": """
        shared = [1]
        first, second = {"list": shared}, (shared,)
        def see():
            first["list"].append(2)
            return second, shared
        def after(): return shared
    """,
    "process": """
        import random, signal, warnings, xml.dom.minidom, json
        os.makedirs("below", exist_ok=True), os.chdir("below"), os.umask(0o27), sys.setrecursionlimit(1234)
        os.environ["CHANGED"] = "yes"
        sys.argv.append("extra"), sys.path.append("/extra"), warnings.simplefilter("error", UserWarning)
        json.SETTING = 5
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        caught, parent = [], os.getpid()
        signal.signal(signal.SIGUSR1, lambda *_: caught.append("signal"))
        def see():
            signal.raise_signal(signal.SIGUSR1)
            try: warnings.warn("now an error")
            except UserWarning: caught.append("warning")
            return (os.getcwd(), os.umask(0), sys.getrecursionlimit(), os.environ["CHANGED"], sys.argv[-1], sys.path,
                    json.SETTING, caught, os.getppid() == parent, mp.parent_process().is_alive(), __name__,
                    os.path.basename(__file__), mp.current_process().name, mp.get_start_method(),
                    xml.dom.minidom.__name__, signal.getsignal(signal.SIGPIPE))
    """,
    "logging": """
        import logging
        handlers = [logging.StreamHandler(sys.stdout), logging.FileHandler("log", "w")]
        logging.basicConfig(level="INFO", format="%(name)s says %(message)s", handlers=handlers)
        log = logging.getLogger("app")
        logging.addLevelName(25, "NOTE")
        def see(): log.info(logging.getLevelName(25)), log.debug("hidden")
        def after(): return open("log").read()
    """,
    "descriptors": """
        import socket
        reader, writer = os.pipe()
        (ours, theirs), (near, far), file = socket.socketpair(), mp.Pipe(), open("file", "w")
        def see():
            os.write(writer, b"pipe"), theirs.send(b"socket"), far.send("connection")
            print("file", file=file, flush=True)
            return os.get_inheritable(writer)
        def after(): return os.read(reader, 9), ours.recv(9), near.recv(), open("file").read()
    """,
    "shared state": """
        import threading
        event, array, queue = mp.Event(), mp.Array("d", 2), mp.JoinableQueue()
        lock, condition = mp.RLock(), mp.Condition()
        held, manager, thread_lock, local = mp.Lock(), mp.Manager(), threading.Lock(), threading.local()
        proxy, local.x = manager.dict(), 1
        held.acquire()
        def see():
            with lock, lock, condition, thread_lock:
                array[1], proxy["key"] = 2.5, local.x
            event.set(), queue.put("item")
            return held.acquire(False)
        def after(): return event.is_set(), array[:], dict(proxy), queue.get()
    """,
    "objects of libraries": """
        import library, random
        from library import CONFIG, MISSING, settings, table
        from multiprocessing import Queue
        from random import randint, random as fraction
        held, made, library.slot = [MISSING, CONFIG, settings.set], library.start(), [1]
        settings.set(3), made.set(4), CONFIG.update(scale=5)
        table.name = table["name"] = "both"
        def see():
            random.seed(1)
            before = repr(library.state())
            held[1]["new"], _ = 1, held[2](6)
            return (randint(0, 10**6), fraction(), library.missing() is MISSING is held[0], before, library.state(),
                    made.level, Queue().empty(), table is library.table, table, table.name)
    """,
    "changes to libraries": """
        import decimal, library, prepare
        from library import Settings
        def change(key):
            library.CONFIG[key] = 2
            del library.CONFIG["old"]
        library.CONFIG["scale"], Settings.level, Settings.options["fast"], decimal.getcontext().prec = 5, 2, True, 3
        Settings.set = staticmethod(lambda level: -level)
        library.COUNT += 1
        library.NAMES.append("name"), change("new")
        def see(): return library.state(), Settings().set(1), decimal.Decimal(1) / 3
    """,
    "own ways of pickling": """
        import sqlite3
        class Lossy:
            scale = 1
            def __getstate__(self): return {}
        class Slotted:
            __slots__ = ("x", "unset")
            def __getstate__(self): raise TypeError("not for pickling")
        class Reopens:
            def __init__(self): self.database, self.x = sqlite3.connect(":memory:"), 7
            def __getstate__(self): return {"x": self.x}
            def __setstate__(self, state): self.__init__(), vars(self).update(state)
        lossy, slotted = Lossy(), Slotted()
        lossy.scale, lossy.me, lossy.store, slotted.x = 5, lossy, Reopens(), 6
        def see():
            return lossy.me.scale, slotted.x, lossy.store.database.execute("select ?", [lossy.store.x]).fetchall()
    """,
    "annotations": """
        import typing
        T = typing.TypeVar("T")
        class Box(typing.Generic[T]):
            def open(self, times: int): return unpack(self)
        def unpack(box: Box[int], others: typing.List["Box"] = ()) -> "str": pass
        def odd(x: (n for n in [1])): return 1
        def see(): return typing.get_type_hints(unpack), Box.open.__annotations__, odd(0)
    """,
    "single dispatch": """
        import collections.abc, functools
        class Own: pass
        @functools.singledispatch
        def name(value): return "other"
        name.register(Own, lambda value: "own"), name.register(collections.abc.Sized, lambda value: "sized")
        name(Own()), name(1)
        def see():
            name.register(int, lambda value: "int")
            return [name(value) for value in (Own(), [], 1, None)]
    """,
    "caches": """
        import functools, sqlite3
        calls = []
        def load(*arguments, **keywords):
            calls.append((arguments, keywords))
            return {"scale": 1}
        def ask(f): return [f(), f(1), f((1, 2)), f("a", 2.5), f(1, key=2, other=3), f(result=None)]
        cached = [functools.lru_cache(size, typed)(load) for size in (None, 0, 6) for typed in (False, True)]
        for index, result in enumerate(result for f in cached for result in ask(f)): result["scale"] = index
        recent = functools.lru_cache(2)(load)
        recent(1), recent(2), recent(1)
        class Model:
            @functools.lru_cache
            def part(self, name): return sqlite3.connect(":memory:") if name == "database" else load(name)
        model = Model()
        model.part("database"), model.part("weights").clear(), calls.clear()
        def see():
            return ([ask(f) for f in cached], recent(3), recent(1), model.part("weights"), calls, recent.__name__,
                    model.part("database").execute("select 1").fetchall())
    """,
    "what the parent has yet to write": """
        untouched, flushed = open("untouched", "w"), open("flushed", "wb")
        untouched.write("a" * 4000), untouched.write("b" * 5000), untouched.write("c" * 3000), flushed.write(b"once")
        def see(): return untouched.name, flushed.flush()
        def after(): return untouched.close(), flushed.close(), len(open("untouched").read()), open("flushed").read()
    """,
    "unused things that do not pickle": """
        import sqlite3
        database, numbers = sqlite3.connect(":memory:"), (n for n in range(3))
        def see(): return "fine"
        def after(): return database.execute("select 1").fetchall(), next(numbers)
    """,
}
LIBRARY = """
    OFFSET, COUNT, CONFIG, NAMES, MISSING, current, slot = 0, 0, {"scale": 1, "old": 1}, [], object(), None, []
    class Settings:
        level, options = 0, {}
        def set(self, level): self.level = level
    class Table(dict): pass
    settings, table = Settings(), Table()
    def start():
        global current
        current = Settings()
        return current
    def missing(): return MISSING
    def state(): return OFFSET, COUNT, CONFIG, NAMES, Settings.level, Settings.options, settings.level, slot
"""
END = """
def child(touch):
    seen = see()
    print(touch(), seen, flush=True)
touch = gpu if "gpu" in sys.argv else type(None)
touch()
process = mp.Process(target=child, args=(touch,))
process.start(), process.join()
print(process.exitcode, globals().get("after", str)())
"""


@pytest.mark.parametrize("case", CASES)
def test_the_child_behaves_as_a_fork_does(forking, case):
    program = textwrap.dedent(CASES[case]) + END
    forking.write("site-packages/library.py", LIBRARY)
    forking.write("prepare.py", "import library\nlibrary.OFFSET = 100")
    path = {"PYTHONPATH": "site-packages"}
    assert forking.output(program, "gpu", **path) == forking.output(program, mode=None, **path)

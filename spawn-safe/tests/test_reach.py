"""Which work counts as leading to the GPU."""

import pytest

# Laid out as the real packages are, which hold data code beside their models.
LIBRARIES = {
    "whisper/__init__.py": "from .audio import log_mel_spectrogram\ndef load_model(name): pass",
    "whisper/audio.py": "def log_mel_spectrogram(audio): return audio",
    "ultralytics/__init__.py": "class YOLO: pass",
    "ultralytics/data.py": "class YOLODataset:\n    def __getitem__(self, index): return index",
    "sentence_transformers/__init__.py": "from .SentenceTransformer import SentenceTransformer",
    "sentence_transformers/SentenceTransformer.py": """
        class SentenceTransformer:
            def __init__(self): self.device = "cuda"
            def tokenize(self, text): return text
            def encode(self, text): return self.device
    """,
}
STAY_FORKED = [
    'self.cfg.get("size")',
    'self.cfg.get("size", 3)',
    'self.cfg.get("absent")',
    'self.cfg.get("absent", max(index, 1))',
    'self.ordered.get("size"), self.ordered["size"]',
    '{}.get("device"), self',
    "self.images[index]",
    "whisper.log_mel_spectrogram(index)",
    "from whisper import log_mel_spectrogram",
    'self.model.tokenize("text")',
]
ARE_SPAWNED = [
    'self.cfg.get("device")',
    'self.cfg.get("absent", "cuda")',
    'self.cfg.get("absent", self.device)',
    'self.cfg.get("dev" + self.rest)',
    'self.cfg.get("dev" + self.rest, 1)',
    'self.cfg.get("DEVICE".lower())',
    'self.aliased.get("where")',
    'whisper.load_model("base")',
    'import whisper; whisper.load_model("base")',
    "ultralytics.YOLO()",
    'self.model.encode("text")',
]


@pytest.mark.parametrize(("lines", "forked"), [(STAY_FORKED, True), (ARE_SPAWNED, False)], ids=["cpu", "gpu"])
def test_a_worker_is_spawned_only_for_what_its_dataset_uses(forking, lines, forked):
    for name, text in LIBRARIES.items():
        forking.write(f"site-packages/{name}", text)
    program = """
        import collections, sentence_transformers, ultralytics.data, whisper
        class Aliased(dict):
            def get(self, key): return self["device"]
        class Dataset:
            def __init__(self):
                self.cfg, self.device, self.rest = {"device": "cuda", "size": 2}, "cuda", "ice"
                self.ordered, self.aliased = collections.OrderedDict(self.cfg), Aliased(self.cfg)
                self.images, self.model = ultralytics.data.YOLODataset(), sentence_transformers.SentenceTransformer()
        HASH = gpu(hash("text"))
        def work(dataset):
            dict(device=dataset[0])
            print(hash("text") == HASH)
        for line in sys.argv[1:]:
            exec(f"def item(self, index): {line}")
            Dataset.__getitem__ = item
            child = mp.Process(target=work, args=(Dataset(),))
            child.start(), child.join()
    """
    said = forking.output(program, *lines, PYTHONPATH="site-packages").split()
    assert dict(zip(lines, said)) == dict.fromkeys(lines, str(forked))


@pytest.mark.parametrize("call", ["work, docs", "apply, docs, work, docs", "Work(), docs"])
def test_a_large_argument_does_not_hide_the_function(forking, call):
    program = f"""
        from concurrent.futures import ProcessPoolExecutor
        STEPS = dict(last=gpu)
        def work(docs): return [step(len(docs)) for step in STEPS.values()]
        def apply(docs, function, _): return function(docs)
        class Work:
            def __call__(self, docs): return work(docs)
        docs = gpu([[[(i, j) for i in range(20)] for j in range(20)] for _ in range(200)])
        with ProcessPoolExecutor(1) as pool:
            print(pool.submit({call}).result())
    """
    assert forking.output(program) == "[200]"


ONLY_A_WORD = ["word.upper()", 'cfg["device"].upper(), list(cfg.values())', "text.clean(word)", "word in WORDS"]
A_DEVICE = [
    "box.to(word)",
    "box.to(*WORDS)",
    "dict(device=word)",
    "dict(*(), map_location=word)",
    "transformers.pipeline(1, **cfg)",
    "import transformers; transformers.pipeline(1, word)",
    "models.load(**cfg)",
    "models.Model(word)",
]


@pytest.mark.parametrize(("lines", "forked"), [(ONLY_A_WORD, True), (A_DEVICE, False)], ids=["word", "device"])
def test_a_string_in_data_counts_only_if_the_code_could_use_it(forking, lines, forked):
    forking.write("site-packages/transformers.py", "def pipeline(*given, **options): pass")
    forking.write("site-packages/text.py", "def clean(word): pass")
    forking.write("site-packages/models.py", "def load(device): pass\nclass Model:\n def __init__(self, device): pass")
    program = """
        import models, text, transformers
        class Box:
            def to(self, where): pass
        HASH, WORDS, box = gpu(hash("text")), ["cuda"], Box()
        for line in sys.argv[1:]:
            exec(f"def work(word, cfg): {line}; print(hash('text') == HASH, flush=True)")
            arguments = "cuda", {"device": "cuda"}
            child = mp.Process(target=work, args=arguments)
            child.start(), child.join()
            with mp.Pool(1) as pool:
                pool.apply(work, arguments)
    """
    said = forking.output(program, *lines, PYTHONPATH="site-packages").split()
    assert dict(zip(lines, zip(said[::2], said[1::2]))) == dict.fromkeys(lines, (str(forked),) * 2)


def test_a_string_and_its_use_count_only_in_the_same_task(forking):
    program = """
        HASH, DEVICE = gpu(hash("text")), "cuda"
        def name(): return DEVICE
        def place(where): return dict(device=where)
        def both(): return place(name())
        def is_fork(): return hash("text") == HASH
        for tasks in ([(place, ["cpu"]), (name, [])], [(name, []), (both, [])]):
            with mp.Pool(1) as pool:
                [pool.apply(*task) for task in tasks]
                print(pool.apply(is_fork))
    """
    assert forking.output(program) == "True\nFalse"


def test_the_words_of_a_task_are_not_looked_at_one_by_one(forking):
    program = """
        calls = []
        def count(frame, event, _): calls.extend([event] * (event == "call"))
        def work(docs): return len(calls)
        gpu()
        with mp.Pool(1, sys.setprofile, [count]) as pool:
            tasks = [[[f"w{i}" for i in range(words)] for _ in range(50)] for words in (1, 1, 1, 100)]
            *_, start, few, many = [pool.apply(work, [docs]) for docs in tasks]
        print(many - few <= 2 * (few - start))
    """
    assert forking.output(program) == "True"

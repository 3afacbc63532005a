"""How sure the analysis is that a piece of work needs the GPU, on each Python's bytecode."""

import pytest

# Laid out as the real packages are, which hold data code beside their models.
LIBRARIES = {
    "whisper/__init__.py": "from .audio import log_mel_spectrogram\ndef load_model(name): pass",
    "whisper/audio.py": "def log_mel_spectrogram(audio): return audio",
    "ultralytics/__init__.py": "class YOLO: pass",
    "ultralytics/data.py": "class YOLODataset:\n    def __getitem__(self, index): return index",
    "transformers.py": "def pipeline(*given, **options): pass",
    "text.py": "def clean(word): pass",
    "models.py": "def load(device): pass\nclass Model:\n def __init__(self, device): pass",
    "embedder.py": "import __main__\ndef embed(x): return __main__.gpu(x)",
}
PROGRAM = """
import collections, contextlib, embedder, functools, models, text, time, transformers, ultralytics.data, whisper, zlib
from gpushare_spawn.origin import Program
from gpushare_spawn.repair.analysis.calls import analyse
ON, OFF, CONFIG, WORDS, STEPS = True, False, {"device": "cuda", "size": 2, "gpu": False}, ["cuda"], [str, gpu]
lock, queue, log, unknown = mp.Lock(), mp.Queue(), open("log", "w"), functools.partial(zlib.crc32, b"")
def maybe(on_gpu=False): return gpu() if on_gpu else None
def switch_on():
    global OFF
    OFF = True
def check(value):
    if value: sys.exit()
def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords): return function(*arguments, **keywords)
    return wrapper
class Base:
    def predict(self): return gpu()
class Model(Base):
    def __init__(self): self.on_gpu, self.device, self.images = False, "cuda", ultralytics.data.YOLODataset()
    def predict(self): return super().predict()
    def collate(self, rows): return list(rows)
    @property
    def wants_gpu(self): return self.on_gpu
model, wrapped = Model(), logged(maybe)
for case in sys.argv[1:]:
    exec("def work(x, word):\\n " + case.replace("\\n", "\\n "))
    found = analyse(lambda analysis: analysis.call(work, [3, "cuda"], {}), Program())
    print(found.need.name + " after an effect" * (found.need.name == "POSSIBLE" and found.effect_first > 1))
"""
CASES = {
    "NONE": [
        "return x * x",
        "if OFF: gpu()",
        "if x > 5 or not ON: gpu()",
        "if x % 2 == 0: gpu()",
        "if x is None: gpu()",
        "if 'gpu' in sys.argv or os.environ.get('GPU'): gpu()",
        "maybe(), maybe(False), wrapped(on_gpu=OFF)",
        "if CONFIG['gpu'] or CONFIG.get('absent') or model.wants_gpu: gpu()",
        "model.collate([CONFIG['size']])",
        "word.upper(), CONFIG['device'].upper(), word in WORDS, list(CONFIG.values())",
        "dict(device=CONFIG.get('size'))",
    ],
    "HIDDEN": [
        "queue.get().run()",
        "unknown()()",
        "text.clean(word)",
        "whisper.log_mel_spectrogram(x)",
        "model.images[x], ultralytics.data.YOLODataset()",
    ],
    "POSSIBLE": [
        "if unknown(): gpu()",
        "if unknown(): return\ngpu()",
        "check(unknown()), gpu()",
        "assert unknown()\ngpu()",
        "switch_on()\nif OFF: gpu()",
        "CONFIG['gpu'] = unknown()\nif CONFIG['gpu']: gpu()",
        "CONFIG.update(gpu=unknown())\nif CONFIG['gpu']: gpu()",
        "model.on_gpu = unknown()\nif model.on_gpu: gpu()",
        "try: return CONFIG[unknown()]\nexcept KeyError: gpu()",
        "try: int(word), gpu()\nexcept ValueError: pass",
        "with contextlib.suppress(ValueError): int(word), gpu()",
        "while unknown(): pass\ngpu()",
        "for _ in range(unknown()): gpu()",
        "print('ready'), queue.put(1)\nfor _ in iter(queue.get, None): gpu()",
        "(gpu() for _ in [1])",
        "[step(x) for step in STEPS]",
        "getattr(model, unknown())()",
        "if unknown(): gpu()\nlog.write('after')",
        "unknown().to(word)",
        "dict(device=WORDS[unknown()])",
        "transformers.pipeline(1, word)",
        "models.load(word)",
        "models.Model(word)",
        "import whisper; whisper.load_model('base')",
        "ultralytics.YOLO()",
    ],
    "POSSIBLE after an effect": [
        "log.write('before')\nif unknown(): gpu()",
        "with lock: pass\nif unknown(): gpu()",
        "queue.put(time.time())\nif unknown(): gpu()",
        "while True:\n if unknown(): gpu()\n print(x, file=log)",
        "if unknown():\n import jax; jax.devices()",
    ],
    "CERTAIN": [
        "gpu()",
        "if ON and x == 3: gpu()",
        "maybe(True)",
        "wrapped(on_gpu=ON)",
        "log.write('before'), gpu()",
        "if unknown(): print(x)\ngpu()",
        "for _ in range(unknown()): print(x)\ngpu()",
        "for _ in range(x): gpu()",
        "with lock: gpu()",
        "model.predict()",
        "Model().predict()",
        "(lambda: maybe(x))()",
        "embedder.embed(x)",
        "transformers.pipeline(1, **CONFIG)",
        "import torch; torch.ones(1, device=CONFIG['device'])",
    ],
}


@pytest.mark.parametrize("expected", CASES)
def test_the_need_of_the_gpu_is(box, expected):
    for name, text in LIBRARIES.items():
        box.write(f"site-packages/{name}", text)
    found = box.output(PROGRAM, *CASES[expected], PYTHONPATH="site-packages").splitlines()
    assert [(case, need) for case, need in zip(CASES[expected], found) if need != expected] == []
    assert len(found) == len(CASES[expected])

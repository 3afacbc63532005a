"""every_framework.py NAME...: runs those programs at once, and prints as JSON what each gave."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nvidia.cu13

HERE = Path(__file__).parent
CUBLAS = f"{nvidia.cu13.__path__[0]}/lib"
LINK = f"-L{CUBLAS} -l:libcublas.so.13 -l:libcublasLt.so.13 -Xlinker -rpath={CUBLAS}"


def run(name):
    """cuBLASLt's own log shows which of the shim's targets it was given."""
    command = f"{sys.executable} {HERE}/frameworks.py {name}"
    if name.endswith(".cu"):
        command = f"/usr/local/cuda/bin/nvcc -O2 -arch=sm_90 {HERE}/{name} -o program {LINK} && ./program"
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"CUBLASLT_LOG_LEVEL": "2", "CUBLASLT_LOG_FILE": f"{folder}/cublas-%i.log"}
        done = subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True, timeout=80)
        log = "".join(file.read_text() for file in Path(folder).glob("cublas-*.log"))
    lean = [target for target in (8, 16, 32) if re.search(rf"smCountTarget={target}\b", log)]
    return {"code": done.returncode, "output": done.stdout, "errors": done.stderr[-1500:], "lean": lean}


with ThreadPoolExecutor(len(sys.argv)) as pool:
    print(json.dumps(dict(zip(sys.argv[1:], pool.map(run, sys.argv[1:]), strict=True))))

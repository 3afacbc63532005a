"""Installs conda-forge packages: install_conda.py FOLDER FINAL_PREFIX SPEC..."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(folder: Path, final_prefix: str, specs: list[str]) -> None:
    downloads = folder / "downloads"
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, folder, cache_dir=downloads, alternative_target_prefix=final_prefix, show_progress=False
    )


asyncio.run(install(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
# rattler's threads can crash an interpreter that shuts down in the usual way (pyo3-async-runtimes, issue 40).
os._exit(0)

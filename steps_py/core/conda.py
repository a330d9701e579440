"""Installs conda-forge packages without conda.

run.sh runs `python -m steps_py.core.conda PREFIX SPEC` to install the project's Python, so this
module and its imports must be valid on Python 3.9, which macOS ships.
"""

import asyncio
import sys
from pathlib import Path

import rattler

from steps_py.core.errors import SenoneError


def install_package(spec: str, prefix: Path) -> None:
    """Install the package that matches `spec`, and its dependencies, into `prefix`."""

    async def solve_and_install() -> None:
        virtual_packages = rattler.VirtualPackage.detect()
        packages = await rattler.solve(["conda-forge"], [spec], virtual_packages=virtual_packages)
        await rattler.install(packages, prefix, show_progress=sys.stderr.isatty())

    try:
        asyncio.run(solve_and_install())
    except Exception as error:  # rattler's errors have no narrower common base class.
        raise SenoneError(f"could not install {spec} from conda-forge: {error}") from None


if __name__ == "__main__":
    try:
        install_package(sys.argv[2], Path(sys.argv[1]))
    except SenoneError as error:
        sys.exit(f"run.sh: {error}")

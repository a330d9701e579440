"""Finds Kaldi and flite, and installs conda-forge's builds for users who have none."""

import os
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

from steps_py.core.errors import SenoneError
from steps_py.core.machine import get_cache_directory
from steps_py.core.progress import log_message


class Tool(NamedTuple):
    name: str
    probe_program: str
    """A program whose presence shows that the user has the tool."""
    conda_spec: str

    @property
    def prefix(self) -> Path:
        return get_cache_directory() / "tools" / self.name

    @property
    def marker_path(self) -> Path:
        return self.prefix / ".installed"


KALDI = Tool("kaldi-5.5.1172", "latgen-faster-mapped", "kaldi ==5.5.1172 cpu*")
FLITE = Tool("flite", "flite", "flite >=2.2,<3")


@cache
def build_search_path() -> str:
    """Return a PATH value: $KALDI_ROOT's directories, the user's PATH, and installed tools."""
    directories = []
    if root := os.environ.get("KALDI_ROOT"):
        for pattern in ("src/*bin", "tools/openfst/bin", "bin"):
            directories += sorted(map(str, Path(root).absolute().glob(pattern)))
        if not shutil.which(KALDI.probe_program, path=os.pathsep.join(directories)):
            raise SenoneError(f"KALDI_ROOT is {root}, but it contains no compiled Kaldi")
    directories += os.environ.get("PATH", os.defpath).split(os.pathsep)
    for tool in (KALDI, FLITE):
        if tool.marker_path.exists() and not _is_in_search_path(directories, tool):
            # Prepended, because other builds of the same programs (OpenFst's) are incompatible.
            directories.insert(0, str(tool.prefix / "bin"))
    return os.pathsep.join(dict.fromkeys(directories))


def _is_in_search_path(directories: list[str], tool: Tool) -> bool:
    return shutil.which(tool.probe_program, path=os.pathsep.join(directories)) is not None


@cache
def locate_program(program: str) -> str:
    path = shutil.which(program, path=build_search_path())
    if path is None:
        raise SenoneError(
            f"cannot find the program {program}. Run `senone setup` to install Kaldi, "
            "or set KALDI_ROOT to a complete Kaldi build"
        )
    return path


def ensure_installed(tool: Tool) -> None:
    if _is_in_search_path(build_search_path().split(os.pathsep), tool):
        return
    from steps_py.core.conda import install_package

    log_message(f"Installing {tool.name} from conda-forge into {tool.prefix}")
    install_package(tool.conda_spec, tool.prefix)
    tool.marker_path.touch()
    build_search_path.cache_clear()

"""The commands behind `run.sh --setup` and path.sh."""

import os
import sysconfig

from steps_py.kaldi.execution import tools


def install_tools() -> None:
    """Install conda-forge's Kaldi and flite, unless this machine has them."""
    tools.ensure_installed(tools.KALDI)
    tools.ensure_installed(tools.FLITE)


def print_search_path() -> None:
    """Print a PATH on which senone and Kaldi's programs are found."""
    print(os.pathsep.join([sysconfig.get_path("scripts"), tools.build_search_path()]))

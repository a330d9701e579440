"""Runs each senone command of the tests in a fork of one process that has imported torch.

The tests start hundreds of commands, and importing torch would be a third of their time.
Usage: server.py LISTENING_DESCRIPTOR. The server exits when its standard input is closed.
"""

import gc
import json
import os
import pkgutil
import select
import signal
import socket
import sys
import traceback
from importlib import import_module
from io import FileIO, TextIOWrapper

import numba

import steps_py
from steps_py.cli.main import main


def run_request(connection):
    """Run the client's command, and exit with its status."""
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    arguments, directory, environment = json.loads(connection.makefile("rb").readline())
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    # The server's stream objects have cached whether their files are seekable.
    sys.stdin, sys.stdout, sys.stderr = (
        TextIOWrapper(FileIO(0, "r")),
        *(
            TextIOWrapper(FileIO(n, "w"), errors="backslashreplace", write_through=True)
            for n in (1, 2)
        ),
    )
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:], status = arguments, 1
    try:
        status = main()
    except SystemExit as system_exit:
        status = system_exit.code
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def supervise_request(connection):
    """Send the exit code of the command to the client, or kill it if the client dies first."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    exit_reader, exit_writer = os.pipe()
    if not (pid := os.fork()):
        run_request(connection)
    os.close(exit_writer)
    poller = select.poll()
    poller.register(exit_reader, select.POLLHUP)
    poller.register(connection, select.POLLHUP)
    if exit_reader not in dict(poller.poll()):
        os.kill(pid, signal.SIGKILL)
    else:
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    for module in pkgutil.walk_packages(steps_py.__path__, "steps_py."):
        if not module.name.endswith("__main__"):
            import_module(module.name)
    numba.njit(lambda: 0)()  # Initialises the compiler.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=int(sys.argv[1]))
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if not os.fork():
                try:
                    supervise_request(client)
                finally:
                    os._exit(0)

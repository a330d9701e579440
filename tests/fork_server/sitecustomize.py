"""Forwards `python -m steps_py COMMAND` to server.py, if TEST_FORK_SERVER names its socket.

Python imports this module at start-up, because conftest.py puts its directory on PYTHONPATH.
"""

import os
import sys


def forward_command(socket_path, arguments):
    """Run `arguments` in a fork of the server, with our standard streams. Return its exit code."""
    import json
    import socket

    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(socket_path)
        socket.send_fds(connection, [b"\0"], [0, 1, 2])
        connection.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        return int(connection.recv(16) or 1)


def get_forwardable_arguments():
    """A recipe and a rank depend on their parent processes, so they are not forwarded."""
    words = [word for word in sys.orig_argv[1:3] if word != "-P"] + sys.orig_argv[3:]
    if words[:2] == ["-m", "steps_py"]:
        arguments = words[2:]
    elif words and os.path.basename(words[0]) == "senone":
        arguments = words[1:]
    else:
        return None
    is_recipe = {"run", "run-subword-recipe"} & {*arguments[:1]}
    return None if is_recipe or "RANK" in os.environ else arguments


if os.environ.get("TEST_FORK_SERVER") and (command := get_forwardable_arguments()):
    exit_code = forward_command(os.environ["TEST_FORK_SERVER"], command)
    if exit_code < 0:
        import signal

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)

"""Stands in for the `python` command, and runs each script in a fork of a server that has imported its libraries.

    python fork_server.py serve SOCKET MODULE...
    python -IS fork_server.py run SOCKET [-u] {SCRIPT | -m MODULE} ARGUMENT...

The script gets the command's streams, folder, environment and signals, and `opentelemetry-instrument` reaches it in
the usual way, through `sitecustomize`. But its parent is not the command's, and with PyTorch loaded its interpreter is
not torn down after the exit handlers. A test of either needs the real `python`.
"""

import atexit
import contextlib
import gc
import importlib.util
import marshal
import os
import runpy
import signal
import socket
import sys
import threading

STREAMS = (0, 1, 2)
FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run(address, *arguments):
    """Have the server run a script, and end as the script does."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [marshal.dumps((arguments, dict(os.environ), os.path.realpath(".")))], STREAMS)
        for number in FORWARDED_SIGNALS:
            signal.signal(number, lambda number, frame: server.send(bytes([number])))
        status = int(server.recv(16))
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def serve(address, *modules):
    """Import those of the modules that are installed, then run scripts until killed."""
    del sys.path[0]  # this folder
    status = [1]
    atexit.register(_exit_at_once, status)  # first, so that it runs last
    gc.disable()
    for module in modules:
        if importlib.util.find_spec(module.partition(".")[0]):
            importlib.import_module(module)
    gc.freeze()
    gc.set_threshold(50_000)  # at the usual 700, importing a framework sets off many collections
    gc.enable()

    request = _fork_for_next_request(address)
    try:
        _run_script(*request)
        status[0] = 0
    except SystemExit as ending:
        status[0] = int(ending.code or 0)
        raise


def _fork_for_next_request(address):
    """Return only in a process that is to run a script. Its parent stays behind to supervise it."""
    signal.signal(signal.SIGCHLD, _reap_supervisors)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while True:
            client, _ = listener.accept()
            if os.fork() == 0:
                break
            client.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with client:
        request, streams, *_ = socket.recv_fds(client, 1 << 20, len(STREAMS))
        if pid := os.fork():
            _supervise(pid, client)
    return streams, *marshal.loads(request)


def _reap_supervisors(number, frame):
    """Not with SIG_IGN, under which `time make test` would leave out the scripts' CPU time."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _supervise(pid, client):
    def forward_signals():
        with contextlib.suppress(OSError):
            while number := client.recv(1):
                os.kill(pid, number[0])
            os.kill(pid, signal.SIGKILL)  # as the client must have been

    threading.Thread(target=forward_signals, daemon=True).start()
    try:
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _run_script(streams, arguments, environment, folder):
    for number, stream in zip(STREAMS, streams, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.orig_argv[1:] = arguments
    sys.argv[:] = arguments[arguments[0] == "-u" :]  # torchrun asks for what the server has anyway
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    if sys.argv[0] == "-m":
        sys.path.insert(0, folder)
        runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.realpath(sys.argv[0]).rpartition(os.sep)[0])
        runpy.run_path(sys.argv[0], run_name="__main__")


def _exit_at_once(status):
    if "torch" in sys.modules:  # freeing it would take over a second
        os._exit(status[0])


if __name__ == "__main__":
    {"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:])

"""Run the command so that `run` is transparent: the same streams, signals and exit status."""

import ctypes
import os
import resource
import signal
import subprocess
import sys

from .sidecar import PASSED_ON

_PR_SET_PDEATHSIG = 1


def supervise(command, environment, sidecar):
    """The command's status, negative for a signal."""
    awaited = {*PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    libc = ctypes.CDLL(None)

    def prepare():
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
    except OSError as error:
        print(f"emulator: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    while child.poll() is None:
        number = signal.sigwait(awaited)
        if number == signal.SIGCHLD:
            continue
        # One that went to the whole group, as Ctrl-C does, has reached the command already.
        if not sidecar.also_got(number) or os.getpgid(child.pid) != os.getpgrp():
            child.send_signal(number)
    return child.returncode


def end_like(status):
    """Die of the signal that the command died of, if it did."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    return status

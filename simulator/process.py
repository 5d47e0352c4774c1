"""Runs a command in such a way that whoever signals this process seems to signal the command."""

import ctypes
import os
import signal
import subprocess

PASSED_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def run_to_end(command: list[str], environment: dict[str, str]) -> tuple[int, int]:
    """Returns the command's process id, and its status as a shell would give it."""
    # In this process group the command would get a signal for the group twice. But only here can it read a terminal.
    shares_group = os.isatty(0)
    awaited = {*PASSED_SIGNALS, signal.SIGCHLD}
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare_child() -> None:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)

    group = None if shares_group else 0
    child = subprocess.Popen(command, env=environment, preexec_fn=prepare_child, process_group=group)
    while child.poll() is None:
        received = signal.sigwaitinfo(awaited)
        came_from_terminal = shares_group and received.si_pid == 0
        if received.si_signo != signal.SIGCHLD and not came_from_terminal:
            child.send_signal(received.si_signo)
    return child.pid, child.returncode if child.returncode >= 0 else 128 - child.returncode

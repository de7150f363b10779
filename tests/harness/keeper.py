"""keeper.py FD COMMAND...: runs a command and adopts its orphans, so that none can hide.

Writes the command's pid to the socket FD, later its exit code, and exits with its last descendant.
If the socket closes, as it does when pytest dies, kills them all.
"""

import contextlib
import ctypes
import glob
import os
import signal
import sys
import threading
import time

PR_SET_CHILD_SUBREAPER = 36


def descendants(pid):
    children = []
    for path in glob.glob(f"/proc/{pid}/task/*/children"):
        with contextlib.suppress(OSError), open(path) as file:
            children += map(int, file.read().split())
    return children + [below for child in children for below in descendants(child)]


def kill_all_when_closed(channel):
    with contextlib.suppress(OSError):
        os.read(channel, 1)
    while True:
        for pid in descendants(os.getpid()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)


def main(channel, command):
    def report(number):
        with contextlib.suppress(OSError):
            os.write(channel, b"%d\n" % number)

    os.set_inheritable(channel, False)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    defaults = [signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP]
    child = os.posix_spawnp(command[0], command, os.environ, setpgroup=0, setsigdef=defaults)
    report(child)
    threading.Thread(target=kill_all_when_closed, args=[channel], daemon=True).start()
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == child:
                report(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

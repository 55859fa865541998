"""A process tree like Triton's, which does what a test's signals tell it to."""

import os
import signal
import subprocess
import sys

CRASH, REAP, FAIL_TO_LOAD = signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM
EXIT, GIVE_UP_AS_ORPHAN = signal.SIGUSR1, signal.SIGUSR2  # these two are for a stub


def run_stub():
    print(flush=True)
    if signal.sigwait([EXIT, GIVE_UP_AS_ORPHAN]) == GIVE_UP_AS_ORPHAN:
        notice = f"{os.getpid()} pb_stub.cc:2145]  Non-graceful termination detected."
        print(notice, file=sys.stderr, flush=True)
        signal.raise_signal(signal.SIGKILL)  # a real one dies of a signal too
    sys.exit(1)


def run_triton(stub_count):
    orders = [CRASH, REAP, FAIL_TO_LOAD, signal.SIGTERM]
    signal.pthread_sigmask(signal.SIG_BLOCK, orders)
    command = [sys.executable, "-S", __file__, "/backends/python/triton_python_backend_stub"]
    stubs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(stub_count)]
    for stub in stubs:
        stub.stdout.readline()
    print("stubs", *(stub.pid for stub in stubs), flush=True)

    while (order := signal.sigwait(orders)) == REAP:
        os.wait()
    if order == CRASH:
        print("Signal (11) received.\n 0# a stack trace", flush=True)
        os._exit(134)
    if order == FAIL_TO_LOAD:
        print("failed to load 'speculator': Stub process 'speculator_0_0' is not healthy.")
    else:
        print("Signal (15) received.", flush=True)
    for stub in stubs:
        stub.kill()
        stub.wait()
    sys.exit(order == FAIL_TO_LOAD)


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        run_triton(int(sys.argv[1]))
    else:
        run_stub()

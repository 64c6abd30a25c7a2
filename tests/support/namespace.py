"""Runs a command in a network namespace that has nothing but loopback: python -m tests.support.namespace COMMAND...

Ray needs one here, since it asks the metadata addresses of cloud providers even with its usage statistics off.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

import psutil

NO_NAMESPACE = (
    "Ray asks outside addresses, so here it runs only in a network namespace that has nothing but loopback, which"
    " `make test-ray` makes with `unshare -rn`."
)
_SIOCSIFFLAGS = 0x8914  # From <linux/sockios.h>.
_IFF_UP = 1


def is_isolated():
    """Whether only loopback has an address or is up. A new namespace may also list tunnels, which are down."""
    is_up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    families = (socket.AF_INET, socket.AF_INET6)
    has_address = {name for name, found in psutil.net_if_addrs().items() if any(x.family in families for x in found)}
    return is_up | has_address == {"lo"}


def main():
    """Runs the command in a new namespace, by way of a second run of this module that brings loopback up there."""
    command = sys.argv[1:]
    if command[0] == "--inside":
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        os.execvp(command[1], command[1:])
    try:
        subprocess.run(["unshare", "-rn", "true"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{NO_NAMESPACE} That does not work on this machine ({error}).")
    os.execvp("unshare", ["unshare", "-rn", sys.executable, "-m", __spec__.name, "--inside", *command])


if __name__ == "__main__":
    main()

"""Holds each Python that has this folder on its path to the loopback, whatever a newer Ray may try."""

import os
import socket
import sys
from pathlib import Path

_LOOPBACK = {"127.0.0.1", "::1", "localhost"}


def _refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (*_LOOPBACK, None, socket.gethostname()):
        with Path(os.environ["REFUSED_HOSTS"]).open("a") as log:
            print(host, file=log)
        raise PermissionError(f"only the loopback may be reached, found {host}")


sys.addaudithook(_refuse_other_hosts)

"""`qdequant serve` and `llama-server`, each as a process of its own on a loopback port."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.llama_cpp import environment_for
from qdequant.device import DEVICE_VARIABLE

HOST = "127.0.0.1"
_ERROR_CHARACTERS = 2000
_SECONDS_TO_END = 10


class ServerError(RuntimeError):
    """A server that did not start, or did not answer as it was asked."""


class Server(NamedTuple):
    port: int
    pid: int

    def ask(self, path: str, body: object = None) -> bytes:
        """A GET, or with a body a POST."""
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port)) as connection:
            content = None if body is None else json.dumps(body)
            connection.request("POST" if content else "GET", path, content, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != http.HTTPStatus.OK:
                raise ServerError(f"{path} answered {response.status}: {response.read(_ERROR_CHARACTERS)!r}")
            return response.read()

    def post(self, path: str, **body: object) -> Any:
        return json.loads(self.ask(path, body))

    def resident_bytes(self) -> int:
        """The memory of its process and of that one's workers, on Linux."""
        total = 0
        for file in Path("/proc").glob("[0-9]*/status"):
            with contextlib.suppress(OSError):  # the process has ended
                status = dict(re.findall(r"^(\w+):\s+(\d+)", file.read_text(errors="replace"), re.MULTILINE))
                if str(self.pid) in (status["Pid"], status["PPid"]):
                    total += 1024 * int(status.get("VmRSS", 0))
        return total


def qdequant_serve(model: Path, flags: Sequence[str] = ()) -> contextlib.AbstractContextManager[Server]:
    return _serving([sys.executable, "-m", "qdequant", "serve", str(model), *flags], os.environ)


def llama_server(folder: Path, model: Path, flags: Sequence[str] = ()) -> contextlib.AbstractContextManager[Server]:
    """With all layers on the GPU, or on the CPU beside the emulator. A build that finds no GPU fails."""
    program = str(folder.resolve() / "llama-server")
    device = "none" if os.environ.get(DEVICE_VARIABLE) == "emulator" else "CUDA0"
    command = [program, "--model", str(model), "--device", device, "--gpu-layers", "999", "--fit", "off", "--offline"]
    return _serving([*command, *flags], environment_for(program))


@contextlib.contextmanager
def _serving(command: list[str], environment: Mapping[str, str]) -> Iterator[Server]:
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", HOST, "--port", str(port)]
    environment = {name: value for name, value in environment.items() if not name.endswith("_API_KEY")}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(port, process.pid)
            while not _is_ready(server):
                if process.poll() is not None:
                    raise ServerError(f"the server ended with status {process.returncode}")
                time.sleep(0.1)
            yield server
        except Exception as error:
            log.seek(0)
            error.add_note(f"{' '.join(command)} wrote:\n{log.read()[-_ERROR_CHARACTERS:]}")
            raise
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_END)
            process.kill()


def _is_ready(server: Server) -> bool:
    try:
        server.ask("/health")
    except (ConnectionError, ServerError):
        return False
    return True

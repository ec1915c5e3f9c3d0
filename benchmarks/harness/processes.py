"""A contender's two processes, which stay alive from round to round."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from .rounds import ContenderError

PATIENCE = 300  # seconds


@contextmanager
def spawn(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """The kernel kills it if we die, even while it is stopped."""
    command = ["setpriv", "--pdeathsig=KILL", *command]
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Pair:
    """A server and a client from `harness.contenders`, which end with `stack`.

    `settings` are the fields of `Setup`, and `loop`. A pair that `spins` polls when it has nothing
    to do, so it is stopped between its runs.
    """

    def __init__(
        self,
        stack: ExitStack,
        contender: str,
        settings: Mapping[str, Any],
        *,
        env: Mapping[str, str] | None = None,
        spins: bool = False,
    ) -> None:
        self._spins = spins
        env = {**os.environ, **(env or {})}
        env["PYTHONPATH"] = os.pathsep.join([*sys.path, env.get("PYTHONPATH", "")]).strip(":")
        self.processes = []
        for role, wire in zip(("server", "client"), socket.socketpair(), strict=True):
            job = json.dumps([contender, role, wire.fileno(), settings])
            with wire:
                worker = spawn(
                    [sys.executable, "-P", "-m", "harness.worker", job],
                    env=env,
                    pass_fds=[wire.fileno()],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                )
                self.processes.append(stack.enter_context(worker))
        stack.callback(self._signal, signal.SIGKILL)  # together, or one would mourn the other
        self._answer()

    def measure(self, test: str, count: int) -> float:
        client = self.processes[1]
        if client.poll() is not None:
            raise ContenderError("its process has ended")
        if self._spins:
            self._signal(signal.SIGCONT)
        print(test, count, file=client.stdin, flush=True)
        return float(self._answer())

    def _answer(self) -> str:
        output = self.processes[1].stdout
        assert output is not None
        is_ready = select.select([output], [], [], PATIENCE)[0]
        if not (is_ready and (line := output.readline())):
            self._signal(signal.SIGKILL)
            self.processes[1].wait()
            raise ContenderError("its process has ended" if is_ready else "it hangs")
        if self._spins:
            self._signal(signal.SIGSTOP)
        return line

    def _signal(self, number: int) -> None:
        for process in self.processes:
            process.send_signal(number)

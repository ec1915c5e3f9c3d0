"""Both ends of ``lab-peer``, run as a script inside the guests.

A call makes four TCP connections over the control link. The first carries the request, signal
numbers and the exit status; the others are stdin, stdout and stderr, so each has its own flow
control and its own end. Imports are few, because every call pays for them under emulation.
"""

import marshal
import os
import signal
import socket
import sys
import threading

_PORT = 47
_CONNECT_SECONDS = 10
_UNREACHABLE = 255  # as ssh has it


def call(address: str, command: list[str]) -> int:
    """Run `command` on the peer, and return its exit status."""
    control = _connect(address, _PORT)
    control.sendall(marshal.dumps((command, os.getcwd(), dict(os.environ))))
    port = _receive_number(control)
    stdin, stdout, stderr = (_connect(address, port) for _ in range(3))
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: control.send(bytes([received])))
    _relay(0, stdin.detach())
    for relay in [_relay(stdout.detach(), 1), _relay(stderr.detach(), 2)]:
        relay.join()
    return _receive_number(control)


def serve(address: str, variables: dict[str, str]) -> None:
    """Answer calls for ever. `variables` replace the caller's."""
    listener = socket.create_server((address, _PORT))
    print("ready", flush=True)
    while True:
        control, _ = listener.accept()
        threading.Thread(target=_answer, args=(control, address, variables)).start()


def _answer(control: socket.socket, address: str, variables: dict[str, str]) -> None:
    import subprocess

    with control, control.makefile("rb") as requests:
        command, directory, environment = marshal.load(requests)
        with socket.create_server((address, 0)) as listener:
            listener.settimeout(_CONNECT_SECONDS)
            control.sendall(listener.getsockname()[1].to_bytes(2))
            streams = [listener.accept()[0] for _ in range(3)]

        # Pipes and not the sockets themselves, on which /dev/stdout cannot be opened.
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = (
            os.pipe() for _ in streams
        )
        # env reports a missing directory or program, with the usual statuses.
        process = subprocess.Popen(
            ["/usr/bin/env", "--chdir", directory, "--", *command],
            env={**environment, **variables},
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        for fd in (stdin, stdout, stderr):
            os.close(fd)
        _relay(streams[0].detach(), to_stdin)
        _relay(from_stdout, streams[1].detach())
        _relay(from_stderr, streams[2].detach())

        watcher = threading.Thread(target=_deliver_signals, args=(control, process.pid))
        watcher.start()
        # Left unreaped until the caller has gone, so that no other process gets its number.
        end = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert end is not None
        status = end.si_status + (0 if end.si_code == os.CLD_EXITED else 128)
        try:
            control.sendall(status.to_bytes(2))
        finally:
            watcher.join()
            process.wait()


def _deliver_signals(control: socket.socket, leader: int) -> None:
    """Pass on the caller's signals, and kill a command that outlives its caller."""
    try:
        while number := control.recv(1):
            os.killpg(leader, number[0])
    except OSError:
        pass  # the caller was killed, or its host has died
    finally:
        if os.waitid(os.P_PID, leader, os.WEXITED | os.WNOWAIT | os.WNOHANG) is None:
            os.killpg(leader, signal.SIGKILL)


def _connect(address: str, port: int) -> socket.socket:
    connection = socket.socket()
    connection.settimeout(_CONNECT_SECONDS)
    connection.connect((address.encode(), port))  # a str would import the idna codec
    connection.settimeout(None)
    # A host that loses power says nothing. Notice within about five seconds.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4)
    if port == _PORT:
        # Keepalive is off while a request or a signal is unacknowledged.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 5000)
    return connection


def _receive_number(control: socket.socket) -> int:
    data = control.recv(2, socket.MSG_WAITALL)
    if len(data) < 2:
        raise ConnectionError("the connection was closed")
    return int.from_bytes(data)


def _relay(source: int, sink: int) -> threading.Thread:
    """Copy in the background until either end is done, then close both."""

    def copy() -> None:
        try:
            while data := os.read(source, 1 << 16):
                while data:
                    data = data[os.write(sink, data) :]
        except OSError:
            pass  # Closing passes it on, as an end of file or a broken pipe.
        for fd in (source, sink):
            if fd != 2:  # kept for our own last words
                os.close(fd)

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    return thread


def main(role: str, address: str, *arguments: str) -> int:
    # A socket must not take the number of a closed standard stream.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)

    if role == "serve":
        serve(address, dict(argument.split("=") for argument in arguments))
    command = list(arguments[1:] if arguments[:1] == ("--",) else arguments)
    if not command or command[0] in ("-h", "--help"):
        print("Usage: lab-peer COMMAND...\nRun COMMAND on the lab's second host.", file=sys.stderr)
        return 0 if command else 2
    try:
        return call(address, command)
    except OSError as error:
        print(f"lab-peer: the second host does not answer: {error}", file=sys.stderr)
        return _UNREACHABLE


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

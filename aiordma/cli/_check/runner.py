"""Running the checks. Both ends run this same code, and come to the same report."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing

from aiordma import RdmaError

from .._child import Announce
from .catalogue import CHECKS
from .control import Control, ControlError, Hello, Note, Outcome, Plan, listen
from .data import Failure
from .facts import HostFacts
from .report import ROLES, Report, Result, Role, Status
from .trial import Check, Session, Trial

Progress = Callable[[Result], object]

_LARGE = (8 << 20) + 1  # past 4 MiB, from which memory is pinned on a thread
_HELLO_SECONDS = 10
_GRACE_SECONDS = 30  # beyond a check's deadline, for the other end to say how it went


def run_client(host: str, port: int, device: str | None, plan: Plan, progress: Progress) -> Report:
    return asyncio.run(_client(host, port, device, plan, progress))


def run_server(
    host: str,
    port: int,
    announce: Announce,
    device: str | None,
    progress: Progress = lambda result: None,
) -> Report:
    """Serve one client."""
    return asyncio.run(_server(host, port, announce, device, progress))


async def _client(
    host: str, port: int, device: str | None, plan: Plan, progress: Progress
) -> Report:
    ours = HostFacts.gather()
    cure = "Run `aiordma check --listen` there, with the same --port, and check its firewall."
    try:
        control = await asyncio.wait_for(Control.connect(host, port), _HELLO_SECONDS)
    except (OSError, UnicodeError) as error:
        why = str(error) or "no answer"
        raise RdmaError(f"cannot connect to {host} TCP port {port} ({why}). {cure}") from None
    async with aclosing(control):
        control.send(Hello(ours, plan))
        try:
            hello = await asyncio.wait_for(control.receive(Hello), _GRACE_SECONDS)
        except (ControlError, TimeoutError):
            raise RdmaError(f"{host} port {port} does not answer as a check. {cure}") from None
        return await _Run("client", control, device, ours, hello.host, plan).all(progress)


async def _server(
    host: str, port: int, announce: Announce, device: str | None, progress: Progress
) -> Report:
    ours = HostFacts.gather()
    with listen(host, port) as listener:
        announce(*listener.getsockname()[:2])
        while (hello := await _greet(control := await Control.accept(listener))) is None:
            await control.aclose()
    async with aclosing(control):
        control.send(Hello(ours))
        assert hello.plan is not None
        return await _Run("server", control, device, ours, hello.host, hello.plan).all(progress)


async def _greet(control: Control) -> Hello | None:
    """None for a stranger, such as a port scanner."""
    try:
        hello: Hello = await asyncio.wait_for(control.receive(Hello), _HELLO_SECONDS)
    except (ControlError, TimeoutError):
        return None
    return hello if hello.plan else None


class _Run:
    def __init__(
        self,
        role: Role,
        control: Control,
        device: str | None,
        ours: HostFacts,
        theirs: HostFacts,
        plan: Plan,
    ) -> None:
        if ours.aiordma != theirs.aiordma:
            raise RdmaError(
                f"this host has aiordma {ours.aiordma} and the other {theirs.aiordma!r}. "
                "Both ends run each check, so install one version on both."
            )
        self._role = role
        self._other: Role = "server" if role == "client" else "client"
        self._hosts = {role: ours, self._other: theirs}
        self._checks = [check for check in CHECKS if check.name in plan.checks]
        limits = [host.locked_memory for host in (ours, theirs) if host.locked_memory is not None]
        large = min([_LARGE, *(max(limit // 4, 4096) for limit in limits)])
        self._session = Session(control=control, device=device, timeout=plan.timeout, large=large)
        self._cannot_connect: set[Role] = set()
        self._has_lost_control = False

    async def all(self, progress: Progress) -> Report:
        results = []
        for check in self._checks:
            for actor in ROLES:
                results.append(await self._one(check, actor))
                progress(results[-1])
        session = self._session
        return Report.of(
            hosts=self._hosts,
            nics=dict(zip((self._role, self._other), session.nics or (), strict=False)),
            large_size=session.large,
            results=results,
            speeds={self._role if acts else self._other: s for acts, s in session.speeds.items()},
        )

    async def _one(self, check: Check, actor: Role) -> Result:
        acts = actor == self._role
        if self._has_lost_control:
            return Result(check.name, actor, Status.NOT_RUN, reason="the other end is lost")
        if actor in self._cannot_connect:
            return Result(check.name, actor, Status.NOT_RUN, reason="connect failed")
        nics = self._session.nics
        if nics and (reason := check.skip(*(nics if acts else nics[::-1]))):
            return Result(check.name, actor, Status.SKIPPED, reason=reason)

        start = time.monotonic()
        errors = await self._attempt(check, Trial(self._session, acts=acts))
        if errors and check is CHECKS[0]:
            self._cannot_connect.add(actor)
        status = Status.FAILED if errors else Status.PASSED
        return Result(check.name, actor, status, round(time.monotonic() - start, 3), errors)

    async def _attempt(self, check: Check, trial: Trial) -> dict[Role, str]:
        """What went wrong at each end."""
        errors: dict[Role, str] = {}

        def note(role: Role, outcome: Outcome) -> Outcome:
            if outcome.error is not None:
                errors.setdefault(role, outcome.error)
            return outcome

        # Both ends report before either closes anything, so that no error is a mere consequence.
        control = self._session.control

        async def run_and_report() -> None:
            control.send(note(self._role, await self._our_half(check, trial)))

        ours = asyncio.create_task(run_and_report())
        try:
            with trial.resources:
                try:
                    theirs = note(self._other, await self._their_outcome(trial))
                    # If it ran out of time, so will we, and then the report says where both were.
                    if theirs.error is None or theirs.is_late:
                        await asyncio.wait([ours])
                finally:
                    ours.cancel()
                    await asyncio.wait([ours])
                if ours.cancelled():
                    control.send(Outcome())
                control.send(note(self._role, _close(trial)))
            note(self._other, await self._their_outcome(trial))
        except ControlError as error:
            self._has_lost_control = True
            note(self._role, Outcome(str(error)))
        return {role: errors[role] for role in ROLES if role in errors}

    async def _our_half(self, check: Check, trial: Trial) -> Outcome:
        timeout = self._session.timeout
        try:
            async with asyncio.timeout(timeout):
                await check.run(trial)
        except TimeoutError:
            return Outcome(f"{trial.doing}: not done in {timeout:g} seconds", is_late=True)
        except Failure as failure:
            return Outcome(str(failure))
        except Exception as error:
            return Outcome(f"{trial.doing}: {type(error).__name__}: {error}")
        return Outcome()

    async def _their_outcome(self, trial: Trial) -> Outcome:
        """Pass the other end's notes to the check meanwhile."""
        seconds = self._session.timeout + _GRACE_SECONDS
        try:
            async with asyncio.timeout(seconds):
                while True:
                    message: Note | Outcome = await self._session.control.receive(Note | Outcome)
                    if isinstance(message, Outcome):
                        return message
                    trial.notes.put_nowait(message)
        except TimeoutError:
            raise ControlError(f"the other end has been silent for {seconds:g} seconds") from None
        except asyncio.QueueFull:
            raise ControlError("the other end is out of step") from None


def _close(trial: Trial) -> Outcome:
    try:
        trial.resources.close()
    except Exception as error:
        return Outcome(f"closing: {type(error).__name__}: {error}")
    return Outcome()

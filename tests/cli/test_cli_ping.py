"""`aiordma ping`, on a thread of its own, against listeners on the test's loop."""

import json

import anyio
import anyio.to_thread
import pytest
from click.testing import CliRunner

import aiordma
from aiordma import messages, rpc
from aiordma._pipe.handshake import greeting
from aiordma.cli import main

pytestmark = [pytest.mark.anyio, pytest.mark.one_loop]

LISTENERS = {"messages": messages.listen, "rpc": rpc.Server().listen}


async def ping(listener, *words, **options):
    arguments = ["ping", "localhost", listener.port, "--interval", 0, "--timeout", 100, *words]
    return await anyio.to_thread.run_sync(
        lambda: CliRunner().invoke(
            main, list(map(str, arguments)), catch_exceptions=False, **options
        )
    )


@pytest.mark.parametrize("service", LISTENERS)
async def test_it_finds_the_service_and_times_each_ping(service):
    async with LISTENERS[service]("localhost", 0) as listener:
        text = await ping(listener)
        report = json.loads((await ping(listener, "--json", "--count", 100)).stdout)
    assert text.exit_code == 0
    assert f"serves aiordma.{service}." in text.stdout
    assert "ping 4: " in text.stdout
    assert "4 answered: min " in text.stdout
    assert report["service"] == service
    assert len(report["round_trips_us"]) == 100
    assert min(report["round_trips_us"]) > 0


async def test_the_server_sees_an_orderly_close_and_no_message():
    async with messages.listen("localhost", 0) as listener:
        assert (await ping(listener)).exit_code == 0
        async with listener.accept() as connection:
            assert [message async for message in connection] == []


async def test_a_named_service_is_required_and_leaves_no_warning(caplog):
    async with rpc.Server().listen("localhost", 0) as listener:
        assert (await ping(listener, "--service", "rpc")).exit_code == 0
        assert "turned" not in caplog.text
        wrong = await ping(listener, "--service", "messages")
    assert wrong.exit_code == 3
    assert "aiordma.rpc" in wrong.stderr


async def test_a_secret_comes_from_a_file_the_input_or_the_environment(tmp_path):
    (tmp_path / "secret").write_text("open sesame\n")
    async with rpc.Server().listen("localhost", 0, secret="open sesame") as listener:
        outcomes = [
            await ping(listener, "--secret-file", tmp_path / "secret"),
            await ping(listener, "--secret-file", "-", input="open sesame"),
            await ping(listener, env={"AIORDMA_SECRET": "open sesame"}),
            await ping(listener, env={"AIORDMA_SECRET": "open barley"}),
            await ping(listener, env={"AIORDMA_SECRET": None}),
            await ping(listener, "--secret-file", "-", input="\n"),
        ]
    assert [outcome.exit_code for outcome in outcomes] == [0, 0, 0, 3, 3, 2]
    assert "the secrets differ" in outcomes[3].stderr
    assert "--secret-file" in outcomes[4].stderr


async def test_another_protocol_is_a_refusal_and_a_closed_port_a_failure():
    async with aiordma.listen("localhost", 0) as listener:
        plain = await ping(listener)
    closed = await ping(listener)
    assert (plain.exit_code, closed.exit_code) == (3, 1)
    assert "is not a messages or RPC listener" in plain.stderr
    assert "cannot connect" in closed.stderr


@pytest.mark.soft
async def test_a_server_that_never_answers():
    async with aiordma.listen("localhost", 0, private_data=greeting("messages")) as listener:
        outcome = await ping(listener, "--timeout", 0.2)
    assert outcome.exit_code == 1
    assert "0.2 seconds" in outcome.stderr

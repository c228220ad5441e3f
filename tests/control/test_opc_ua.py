"""The OPC UA example, against a simulated plant on the loopback address."""

import asyncio
import socket

import pytest
from asyncua import Server, ua

from examples.opc_ua import serve
from rllib_mbmpo.cli.export import export
from tests.helpers import Run, small
from tests.toy_envs import Follower

MOVE = 0.25


async def operate(path):
    """Returns the requests after shadow mode and after a dead reading, and the level in between."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"opc.tcp://127.0.0.1:{probe.getsockname()[1]}"
    server, nodes = Server(), {}
    await server.init()
    server.set_endpoint(url)
    server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
    await server.register_namespace("urn:plant")
    first = {"level": 0.0, "target": 0.4, "pump": 0.0, "pump.fallback": -0.1, "pump.request": 0.0}
    for name, value in first.items():
        nodes[name] = await server.nodes.objects.add_variable(f"ns=2;s={name}", f"2:{name}", value)
    await nodes["pump.request"].set_writable()

    async def plant():
        while True:
            pump, level = [await nodes[name].read_value() for name in ("pump.request", "level")]
            await nodes["pump"].write_value(pump)
            await nodes["level"].write_value(level + 0.01 * pump)
            await asyncio.sleep(0.005)

    async with server:
        running = asyncio.create_task(plant())
        await serve(path, url, 0.01, live=False, steps=5)
        shadowed = await nodes["pump.request"].read_value()
        await serve(path, url, 0.02, live=True, steps=5)
        running.cancel()
        level = await nodes["level"].read_value()
        bad = ua.StatusCode(ua.StatusCodes.BadSensorFailure)
        await nodes["level"].write_value(ua.DataValue(ua.Variant(0.0), bad))
        await nodes["pump"].write_value(0.0)
        await serve(path, url, 0.01, live=True, steps=1)
        return shadowed, level, await nodes["pump.request"].read_value()


def test_it_shadows_then_controls_and_falls_back_on_a_bad_reading(tmp_path, capsys):
    names = {"obs_names": ["level", "target"], "action_names": ["pump"]}
    settings = small(
        track={"level": "target"}, max_action_change=MOVE, train_batch_size=200, **names
    )
    export(Run(Follower, settings).trained().save(tmp_path / "run"), tmp_path / "p.onnx", True)
    shadowed, level, fallen_back = asyncio.run(operate(str(tmp_path / "p.onnx")))
    assert shadowed == 0 < level and fallen_back == pytest.approx(-0.1)
    assert capsys.readouterr().out.count("shadow action") == 5

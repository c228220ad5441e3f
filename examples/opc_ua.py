"""Serves a guarded ONNX policy over OPC UA. It needs only asyncua and onnxruntime.

    rllib export run --fallback -o policy.onnx
    python opc_ua.py policy.onnx opc.tcp://HOST:4840 --period 10 [--live]

The server has a node `ns=2;s=NAME` for each reading. Each actuator has `NAME` (its readback),
`NAME.fallback` (the output of the controller in service) and `NAME.request`, which the plant obeys.
Without --live this runs in shadow mode: it prints what it would do, and writes nothing.
The plant must go back to its own controller when the requests stop.
"""

import argparse
import asyncio
import json

import numpy as np
import onnxruntime
from asyncua import Client, Node, ua


async def read(client: Client, nodes: list[Node]) -> np.ndarray:
    """Returns one row of values, with NaN for each whose quality is not good."""
    values = await client.read_attributes(nodes)
    is_good = [each.StatusCode is not None and each.StatusCode.is_good() for each in values]
    row = [
        v.Value.Value if good and v.Value else None for v, good in zip(values, is_good, strict=True)
    ]
    return np.array([row], dtype=np.float32)


async def serve(path: str, url: str, period: float, live: bool, steps: float = np.inf) -> None:
    """Reads the plant and decides, once every `period` seconds."""
    graph = onnxruntime.InferenceSession(path)
    about = {k: json.loads(v) for k, v in graph.get_modelmeta().custom_metadata_map.items()}
    widths = {port.name: port.shape[-1] for port in graph.get_inputs()}
    memory = {"state": np.zeros((1, widths["state"]), np.float32)} if "state" in widths else {}
    async with Client(url) as client:

        def nodes(role: str, suffix: str = "") -> list[Node]:
            return [client.get_node(f"ns=2;s={name}{suffix}") for name in about[f"{role}_names"]]

        clock, step = asyncio.get_running_loop().time, 0
        start = clock()
        while (step := step + 1) <= steps:
            inputs = {
                "obs": await read(client, nodes("obs")),
                "fallback_action": await read(client, nodes("action", ".fallback")),
            }
            if memory:  # In shadow mode this keeps the policy in step with whoever is in charge.
                inputs |= memory | {"applied_action": await read(client, nodes("action"))}
            action, *state, status = graph.run(None, inputs)
            memory = dict(zip(memory, state, strict=True))
            print("live" if live else "shadow", "action", action[0], "status", status[0])
            if live:
                requests = [ua.Variant(float(x), ua.VariantType.Double) for x in action[0]]
                await client.write_values(nodes("action", ".request"), requests)
            await asyncio.sleep(start + step * period - clock())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("url")
    parser.add_argument("--period", type=float, required=True, help="in seconds, as in training")
    parser.add_argument("--live", action="store_true", help="write the actions to the plant")
    asyncio.run(serve(**vars(parser.parse_args())))

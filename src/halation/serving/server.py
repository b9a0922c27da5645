"""The server keeps nothing between two requests, because openpi's clients never say when an episode begins."""

import asyncio
import ipaddress
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosedError, ConnectionClosedOK

from halation.errors import HalationError, first_line
from halation.limits import MAX_MESSAGE_BYTES
from halation.run.policy import Policy
from halation.serving.messages import pack, unpack

log = logging.getLogger(__name__)


def serve_policy(policy: Policy, host: str, port: int, renames: Mapping[str, str]) -> None:
    """Answer requests one at a time, until the process is interrupted."""
    policy.rename(renames)
    with ThreadPoolExecutor(1) as worker, suppress(KeyboardInterrupt):
        asyncio.run(_Server(policy, worker).run(host, port))


class _Server:
    def __init__(self, policy: Policy, worker: ThreadPoolExecutor) -> None:
        self._policy, self._worker = policy, worker

    async def run(self, host: str, port: int) -> None:
        try:
            # Only a browser sends an origin, and a web page must not reach a robot's policy.
            server = await serve(
                self._converse, host, port, origins=[None], compression=None, max_size=MAX_MESSAGE_BYTES, max_queue=1
            )
        except OSError as error:
            raise HalationError(f"cannot listen on {host}, port {port}: {error.strerror or error}") from error
        async with server:
            robot = self._policy.robot
            needed = ", ".join(name or "one picture" for name, _ in (*robot.cameras, *robot.state_columns))
            steps = f", each of {robot.history} steps with the oldest first" * (robot.history > 1)
            log.info("A request holds %s%s.", needed, steps)
            for address, bound, *_ in (each.getsockname() for each in server.sockets):
                if not ipaddress.ip_address(address).is_loopback:
                    log.warning("The server checks no key, so whoever can reach %s can use the policy.", address)
                log.info("Serving the policy at ws://%s:%d", f"[{address}]" if ":" in address else address, bound)
            await server.serve_forever()

    async def _converse(self, client: ServerConnection) -> None:
        name, loop = "{}:{}".format(*client.remote_address), asyncio.get_running_loop()
        try:
            await client.send(pack(self._metadata()))
            async for request in client:
                await client.send(await loop.run_in_executor(self._worker, self._answer, name, request))
        except ConnectionClosedOK:
            log.warning("The client at %s closed its connection before it had its answer.", name)
        except ConnectionClosedError as error:
            log.warning("The connection of the client at %s was dropped: %s", name, error)

    def _answer(self, name: str, request: bytes | str) -> bytes | str:
        """A client raises a text message as an error, and may go on with the same connection."""
        try:
            return pack({"actions": self._policy.predict_action_chunk(unpack(request))})
        except Exception as error:  # No request may end the server, and its sender must learn the cause.
            cause = str(error) if isinstance(error, HalationError) else f"{type(error).__name__}: {first_line(error)}"
            log.warning("Refused a request from %s: %s", name, cause)
            return cause

    def _metadata(self) -> dict[str, Any]:
        robot, facts = self._policy.robot, self._policy.facts
        return {
            "cameras": {name: [*(recorded or robot.size)[::-1], 3] for name, recorded in robot.cameras},
            "state": dict(robot.state_columns),
            "history": robot.lags,
            "action_names": facts.action_names,
            "chunk": robot.chunk,
            "fps": facts.action_fps,
            "max_message_bytes": MAX_MESSAGE_BYTES,
        }

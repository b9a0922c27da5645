"""`halation serve` in a process of its own, driven by openpi's client."""

import pickle
import re
import signal
import socket
from functools import partial
from queue import Queue
from threading import Thread

import numpy as np
import pytest

pytest.importorskip("openpi_client", reason="`make test` installs it")

import msgpack
from builders import invoke, start_halation
from openpi_client import msgpack_numpy
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from robots import STATE, observation
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

import halation
from halation import HalationError
from halation.limits import MAX_MESSAGE_BYTES


class Served:
    def __init__(self, process):
        self._lines = Queue()
        Thread(target=lambda: [*map(self._lines.put, process.stderr), self._lines.put(None)], daemon=True).start()
        self.host, self.port = self.wait_for(r"ws://(.*):(\d+)").groups()
        self.address = f"ws://{self.host}:{self.port}"

    def wait_for(self, pattern):
        return next(filter(None, (re.search(pattern, x) for x in iter(lambda: self._lines.get(timeout=120), None))))

    def client(self, **options):
        return WebsocketClientPolicy(self.host, int(self.port), **options)


@pytest.fixture(scope="module")
def server(policy_run):
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.
    process = start_halation("serve", policy_run, "--port", 0, "--rename", "hand=wrist", preexec_fn=interruptible)
    try:
        yield (served := Served(process))
        with connect(served.address):
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
    finally:
        process.kill()


@pytest.fixture(scope="module")
def expected(policy_run):
    return halation.load(policy_run).policy().predict_action_chunk(observation())


def request(frame=2, **changes):
    given = observation(frame) | {"task": None, "prompt": "Push"} | changes
    return {key: value for key, value in given.items() if value is not None}


def test_openpis_client_gets_the_actions_of_the_python_call(server, policy_run):
    client, policy = server.client(api_key="unused"), halation.load(policy_run).policy()
    broker = ActionChunkBroker(client, action_horizon=client.get_server_metadata()["chunk"])
    for frame in range(9):
        served = broker.infer(request(frame, prompt="Pull"))["actions"]
        assert served.dtype == np.float32
        np.testing.assert_allclose(served, policy.select_action(observation(frame) | {"task": "Pull"}), rtol=1e-6)
    assert server.host == "127.0.0.1"
    assert client.get_server_metadata()["cameras"] == {"top": [32, 64, 3], "wrist": [32, 32, 3]}


def test_a_clients_own_names_are_understood(server, expected):
    seen = observation()
    for state in ({"observation/state": seen[STATE].astype(">f8")}, {"observation": {"state": list(seen[STATE])}}):
        named = {
            "top": seen["top"],
            "hand": seen["wrist"],
            "prompt": np.str_("Push"),
            "step": np.int64(3),
            "scan": {0: [0.5] * 1080},
        } | state
        np.testing.assert_allclose(server.client().infer(named)["actions"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"wrist": None}, "has no camera wrist"),
        ({"top": np.zeros((32, 64), np.uint8)}, r"top must have the shape \[H, W, 3\], not \[32, 64\]"),
        ({STATE: np.zeros(4)}, r"must have the shape \[3\], not \[4\]"),
        ({STATE: np.array([0, np.nan, 0])}, "value 1 of the state .* is nan"),
        ({"prompt": "x" * 5000}, "max_text_tokens"),
        ({"spare": [[]] * 1000, "more": [[]] * 1000}, "over 1024 lists and maps"),
    ],
)
def test_a_bad_observation_gets_an_error_and_the_connection_lives_on(server, expected, changes, message):
    client = server.client()
    with pytest.raises(RuntimeError, match=message):
        client.infer(request(**changes))
    np.testing.assert_allclose(client.infer(request())["actions"], expected, rtol=1e-6)


def test_what_is_not_openpis_msgpack_gets_an_error(server, expected):
    def array(dtype="<f4", shape=(2,)):
        return msgpack.packb({STATE: {b"__ndarray__": True, b"data": bytes(8), b"dtype": dtype, b"shape": shape}})

    with connect(server.address) as connection:
        connection.recv()
        for message, cause in [
            ("text", "a binary message"),
            (pickle.dumps(request()), "not a message of openpi's msgpack"),
            (b"", "not a message of openpi's msgpack"),
            (msgpack.packb([1]), "a map of feature names"),
            (array("|O"), "only numbers and text"),
            (array("|V4"), "only numbers and text"),
            (array("<f3"), "not a message of openpi's msgpack"),
            (array(shape=[10**9, 10**9]), "do not fit its shape"),
        ]:
            connection.send(message)
            assert cause in connection.recv()
        connection.send(msgpack_numpy.packb(request()))
        np.testing.assert_allclose(msgpack_numpy.unpackb(connection.recv())["actions"], expected, rtol=1e-6)


def test_an_oversized_message_ends_only_its_own_connection(server, expected):
    other = server.client()
    with pytest.raises(ConnectionClosedError, match=f"message too big.* exceeds limit of {MAX_MESSAGE_BYTES} bytes"):
        server.client().infer(request(top=np.zeros(MAX_MESSAGE_BYTES + 1, np.uint8)))
    server.wait_for("was dropped.*message too big")
    np.testing.assert_allclose(other.infer(request())["actions"], expected, rtol=1e-6)


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_dropped_connection_is_reported_and_the_server_lives_on(server, expected, is_whole):
    with connect(server.address) as connection:
        port = connection.socket.getsockname()[1]
        if is_whole:
            connection.send(msgpack_numpy.packb(request()))
        else:
            connection.socket.sendall(b"\x82\xfe\x10\x00mask" + bytes(100))  # the start of a frame of 4096 bytes
        connection.socket.shutdown(socket.SHUT_RDWR)
    server.wait_for(f"client at 127.0.0.1:{port} was dropped")
    np.testing.assert_allclose(server.client().infer(request())["actions"], expected, rtol=1e-6)


def test_a_web_page_and_a_second_server_are_refused(server, policy_run):
    with pytest.raises(InvalidStatus, match="403"):
        connect(server.address, origin="http://localhost")
    with pytest.raises(HalationError, match=f"cannot listen on 127.0.0.1, port {server.port}"):
        invoke("serve", policy_run, "--port", server.port)

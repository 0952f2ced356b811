"""Flower's SuperLink and a SuperNode's side of its Fleet API, each within this process.

Flower's own commands would not do. They serve the Control API, which takes anyone's code, on the
nodes' port. They start a process for each message, poll every 3 s, and outlive a killed parent.
Here only the Fleet API can be reached, no app bundle exists, and a message is a string of bytes.
"""

import logging
import os
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, cast

import httpx
from flwr.app import ConfigRecord, Message, MessageType, Metadata, RecordDict
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.constant import (
    HEARTBEAT_PATIENCE,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    SUPERLINK_NODE_ID,
    SYSTEM_TIME_TOLERANCE,
)
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import NOOP_FEDERATION_ID, NodeStatus, TaskType
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as objects
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.primitives.asymmetric import bytes_to_private_key, public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fl_lightning.errors import InputError, RunError

log = logging.getLogger(__name__)

OFFLINE_SECONDS = 30
"""A node counts as away, and its key as free, once it has been silent for so long."""
_PIECE_BYTES = 2**20
"""Flower sends each piece in a request of its own, which must not time out on a slow link."""
_LARGEST_REQUEST = 4 * _PIECE_BYTES
_YEAR = 365 * 24 * 3600.0
_TRIES = 5
_NODES_CALLS = {
    f"/v1/fleet/{name}"
    for name in (
        *("activate-node", "deactivate-node", "send-node-heartbeat", "pull-messages"),
        *("pull-object", "confirm-message-received", "push-messages", "push-object"),
    )
}


def _message(data: bytes, **metadata: Any) -> Message:
    # The mark keeps Flower from sharing an object between messages that come and go at once.
    mark, starts = secrets.token_hex(8), range(0, len(data), _PIECE_BYTES)
    pieces = {
        str(start): ConfigRecord(
            {"id": f"{mark}{start}", "data": data[start : start + _PIECE_BYTES]}
        )
        for start in starts
    }
    metadata |= {"message_id": "", "group_id": "", "message_type": MessageType.TRAIN, "ttl": _YEAR}
    message = make_message(Metadata(**metadata), RecordDict({**pieces}))
    vars(message.metadata)["_message_id"] = message.object_id
    return message


def _data_of(message: Message) -> bytes:
    content = message.content
    return b"".join(cast(bytes, content[start]["data"]) for start in sorted(content, key=int))


class SuperLink:
    """Admits the nodes with these public keys, which are numbered in that order."""

    def __init__(self, listener: socket.socket, identity: Path, keys: Sequence[str]) -> None:
        """`identity` is a file with the server's certificate and its private key."""
        import uvicorn
        from flwr.superlink.main import create_app

        logging.getLogger("flwr").setLevel(logging.CRITICAL)  # it has a line for each request
        os.environ.pop("FLWR_DATABASE", None)  # the run's checkpoint is the only state that lasts
        self._app, self._refused = create_app(), set[str]()
        self._state = state = self._app.state.linkstate_factory.state()
        self._nodes = [
            state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key.encode(), 0) for key in keys
        ]
        self._run = state.create_run(
            "", "", "", {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        task = state.get_run_info(run_ids=[self._run])[0].primary_task_id
        state.claim_task(task)
        state.activate_task(task)
        del state.task_token_store[task]  # the ServerApp is this process, and needs no heartbeat
        settings = uvicorn.Config(
            self._gate,
            interface="asgi3",
            lifespan="off",
            ws="none",
            ssl_certfile=identity,
            log_config=None,
            log_level=logging.CRITICAL,
            timeout_keep_alive=2 * OFFLINE_SECONDS,
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(settings)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        while not self._server.started:
            self._thread.join(0.02)
            if not self._thread.is_alive():
                raise RunError(f"the SuperLink could not start with {identity}")

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()

    async def _gate(self, scope: Any, receive: Any, send: Callable[..., Awaitable[None]]) -> None:
        """Let through only what a node needs. Flower reads a request before it checks the key."""
        headers = dict(scope["headers"])
        size = int(headers.get(b"content-length", 0))
        is_bounded = size <= _LARGEST_REQUEST and b"transfer-encoding" not in headers
        if scope["path"] not in _NODES_CALLS or not is_bounded:
            await send({"type": "http.response.start", "status": 404 if is_bounded else 413})
            await send({"type": "http.response.body"})
            return

        async def watched(event: Any) -> None:
            is_refusal = scope["path"].endswith("/activate-node") and event.get("status", 0) >= 400
            if is_refusal and (host := scope["client"][0]) not in self._refused:
                self._refused.add(host)
                log.warning("refused a node at %s: its invitation is unknown or in use", host)
            await send(event)

        await self._app(scope, receive, watched)

    def session(self, node: int) -> str | None:
        """Return what changes each time that a node connects, or None while it is away."""
        (info,) = self._state.get_node_info(node_ids=[self._nodes[node]])
        return info.last_activated_at if info.status == NodeStatus.ONLINE else None

    def exchange(self, node: int, session: str, data: bytes, stop: threading.Event) -> bytes | None:
        """Return a node's reply, or None if its session ends first, or `stop` is set."""
        state, store = self._state, self._state.object_store
        with no_object_id_recompute():
            request = _message(
                data,
                run_id=self._run,
                src_node_id=SUPERLINK_NODE_ID,
                dst_node_id=self._nodes[node],
                reply_to_message_id="",
                created_at=time.time(),
            )
            store.preregister(self._run, get_object_tree(request))
            for name, each in get_all_nested_objects(request).items():
                store.put(name, each.deflate())
        key, began = state.store_message_ins(remove_content_from_message(request)), time.monotonic()
        del request
        reply, names = None, list[str]()
        try:
            while not stop.wait(min(0.002 + (time.monotonic() - began) / 200, 0.2)):
                is_present = self.session(node) == session  # one that leaves replies first
                if not reply and (replies := state.get_message_res({key}, self._run)):
                    reply = replies[0].metadata.message_id
                    if replies[0].has_error():
                        return None
                    names = [t.object_id for t in iterate_object_tree(store.get_object_tree(reply))]
                contents = {name: state.get_object(self._run, name) for name in names}
                if reply and all(contents.values()):
                    message = objects.inflate_object_from_contents(reply, contents)
                    return _data_of(cast(Message, message))
                if None in contents.values() or not is_present:
                    return None
            return None
        finally:
            state.delete_messages({key})
            store.delete(key)
            store.delete(reply)


class InUseError(InputError):
    """The server does not know a node's key, or another node has it."""


class SuperNode:
    """One node's connection. A call raises ConnectionError if it must `connect` again."""

    def __init__(self, address: str, certificate: str, key: str) -> None:
        # That one certificate is all that is trusted, so it holds under any name or address.
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.check_hostname = False
        trust.load_verify_locations(cadata=certificate)
        private = bytes_to_private_key(key.encode())
        signer = NodeAuthHttpInterceptor(private, private.public_key())
        self._client = FleetHttpClient(
            f"https://{address}", interceptors=[signer], verify=trust, timeout=2 * OFFLINE_SECONDS
        )
        self._address, self._key = address, public_key_to_bytes(private.public_key())
        self._node, self._closed = Node(), threading.Event()
        self._beat = OFFLINE_SECONDS / HEARTBEAT_PATIENCE
        self._request: Metadata | None = None
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def connect(self, former_id: int) -> int:
        """Begin a session in place of any that is left of a `former_id`. Return the node's id."""
        self._node = Node()
        with self._as_connection_errors():
            self._leave(former_id, httpx.HTTPStatusError)
            request = fleet_pb2.ActivateNodeRequest(
                public_key=self._key, heartbeat_interval=self._beat
            )
            try:
                self._node = Node(node_id=self._client.ActivateNode(request).node_id)
            except httpx.HTTPStatusError as error:
                raise self._refusal(error.response) from None
        return self._node.node_id

    def _refusal(self, response: httpx.Response) -> Exception:
        if response.status_code in (502, 503, 504):  # a proxy's, while the server is away
            return ConnectionError(response.reason_phrase)
        if response.status_code == httpx.codes.UNAUTHORIZED and "date" in response.headers:
            ahead = time.time() - parsedate_to_datetime(response.headers["date"]).timestamp()
            if abs(ahead) > SYSTEM_TIME_TOLERANCE:
                return InputError(
                    f"this machine's clock is {ahead:+.0f} s off the server's; set both right"
                )
        return InUseError(
            f"the server at {self._address} refuses this invitation: another site is using it, or "
            f"it is not one of the server's. That of a site which has just died is free again in "
            f"{OFFLINE_SECONDS} s"
        )

    def close(self) -> None:
        self._closed.set()
        self._leave(self._node.node_id, httpx.HTTPError)
        self._client.close()

    def _leave(self, node_id: int, harmless: type[Exception]) -> None:
        if node_id:
            with suppress(harmless):
                self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node_id))

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(self._beat / 3):
            if (node := self._node).node_id:
                with suppress(httpx.HTTPError, RuntimeError):  # the main thread finds out too
                    self._client.SendNodeHeartbeat(
                        SendNodeHeartbeatRequest(node=node, heartbeat_interval=self._beat)
                    )

    def receive(self) -> bytes | None:
        """Return the next request, if there is one."""
        with self._as_connection_errors():
            # Never tried twice, since the SuperLink hands each message out once.
            found = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=self._node))
            if not found.messages_list:
                return None
            client, own = self._client, (self._node, found.messages_list[0].metadata.run_id)
            request = objects.pull_and_inflate_object_from_tree(
                found.message_object_trees[0],
                calls.make_pull_object_fn_protobuf(partial(_tried, client.PullObject), *own),
                calls.make_confirm_message_received_fn_protobuf(
                    partial(_tried, client.ConfirmMessageReceived), *own
                ),
                return_type=Message,
            )
        vars(request.metadata)["_message_id"] = found.messages_list[0].metadata.message_id
        self._request = request.metadata
        return _data_of(request)

    def reply(self, data: bytes) -> None:
        """Answer the last request."""
        request = cast(Metadata, self._request)
        with self._as_connection_errors(), no_object_id_recompute():
            reply = _message(
                data,
                run_id=request.run_id,
                src_node_id=request.dst_node_id,
                dst_node_id=request.src_node_id,
                reply_to_message_id=request.message_id,
                created_at=request.created_at,  # by the server's clock, which checks it
            )
            heading = fleet_pb2.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[get_object_tree(reply)],
            )
            wanted = _tried(self._client.PushMessages, heading)
            push = partial(_tried, self._client.PushObject)
            objects.push_objects(
                get_all_nested_objects(reply),
                calls.make_push_object_fn_protobuf(
                    push, self._node, request.run_id, wanted.session_id
                ),
                object_ids_to_push=set(wanted.objects_to_push),
            )

    @contextmanager
    def _as_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, objects.ObjectPullError, objects.ObjectPushError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise InputError(
                    f"the server at {self._address} is not the one that wrote this invitation"
                ) from None
            raise ConnectionError(str(error).partition("\n")[0] or type(error).__name__) from None


def _tried(call: Callable[[Any], Any], request: Any) -> Any:
    """Ride out a short cut, so that a long message need not start again."""
    for _ in range(_TRIES - 1):
        with suppress(httpx.TransportError):
            return call(request)
        time.sleep(1)
    return call(request)

"""Socket.IO on eventlet, adapted to Unity's legacy client and tuned for low reply latency.

eventlet is deprecated, so this is the only module that depends on it.
"""

import errno
import ipaddress
import socket
import warnings
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import socketio
from engineio import packet

from steerclone.server.protocol import MAX_MESSAGE_BYTES, USER_AGENT
from steerclone.utils.errors import UserError, format_error

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # eventlet's deprecation notice
    import eventlet
    from eventlet import greenio, tpool, websocket, wsgi

POLL_INTERVAL_S = 0.1
RECEIVE_BUFFER_BYTES = 8192
# Socket.IO packet types
_CONNECT = "0"
_EVENT = "2"


def create_server(on_malformed_message: Callable[[str], None]) -> socketio.Server:
    """Create a server that accepts Unity. `on_malformed_message(sid)` is called for each unparsable message."""
    sio = socketio.Server(
        async_mode="eventlet",
        async_handlers=False,
        always_connect=True,
        max_http_buffer_size=MAX_MESSAGE_BYTES,
        serializer=_ClientPacket,
    )
    handle_connect = sio.eio.handlers["connect"]
    handle_message = sio.eio.handlers["message"]

    def on_connect(engine_sid: str, environ: WSGIEnvironment) -> None:
        handle_connect(engine_sid, environ)
        _enable_ping_replies(sio.eio.sockets[engine_sid])
        # Unity never joins the namespace, and Socket.IO 5 ignores such a client, so inject the request.
        if environ.get("HTTP_USER_AGENT", "").startswith(USER_AGENT.partition("/")[0]):
            handle_message(engine_sid, _CONNECT)

    def on_message(engine_sid: str, data: Any) -> None:
        has_joined = bool(sio.manager.sid_from_eio_sid(engine_sid, "/"))
        packet_type = data[:1] if isinstance(data, str) else None
        if packet_type == _CONNECT and has_joined:
            return  # a second request to join would be rejected
        if packet_type == _EVENT and not has_joined:
            handle_message(engine_sid, _CONNECT)  # a legacy client with another user agent
        try:
            handle_message(engine_sid, data)
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            sid = sio.manager.sid_from_eio_sid(engine_sid, "/")
            if sid:
                on_malformed_message(sid)

    sio.eio.on("connect", on_connect)
    sio.eio.on("message", on_message)
    return sio


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket. Raise UserError if the address cannot be bound."""
    # eventlet.listen sets SO_REUSEPORT, which would let a second server share the port without an error.
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"port {port} is in use. Stop the program that uses it, or choose another with --port."
            ) from None
        raise UserError(f"cannot listen on {host}:{port}: {format_error(error)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted connections inherit this
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def get_connect_host(listener: socket.socket) -> str:
    """Return the IP address at which this computer reaches `listener`. A wildcard address is only for binding."""
    host: str = listener.getsockname()[0]
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def get_url(listener: socket.socket) -> str:
    host = get_connect_host(listener)
    port = listener.getsockname()[1]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_until(
    listener: socket.socket,
    sio: socketio.Server | None,
    dashboard: WSGIApplication,
    should_stop: Callable[[], bool],
    on_poll: Callable[[], None] | None = None,
) -> None:
    """Serve `sio` and `dashboard` until `should_stop()`. It and `on_poll` are called every POLL_INTERVAL_S."""
    if hasattr(websocket.RFC6455WebSocket, "_apply_mask"):  # a private method, so its removal must only cost speed
        websocket.RFC6455WebSocket._apply_mask = staticmethod(_apply_websocket_mask)
    app = _restrict_host_header(dashboard)
    if sio:
        app = socketio.WSGIApp(sio, app)
    if is_loopback(listener):  # on other interfaces, a simulator may use any host name
        app = _restrict_host_header(app)
    eventlet.spawn(wsgi.server, _QuickAckSocket(listener), app, log_output=False, log=_NullLog(), debug=False)
    poll_until(should_stop, on_poll)


def poll_until(should_stop: Callable[[], bool], on_poll: Callable[[], None] | None = None) -> None:
    """Run the event loop until `should_stop()`. After `serve_until` has returned, this resumes its server."""
    while not should_stop():
        eventlet.sleep(POLL_INTERVAL_S)
        if on_poll:
            on_poll()


def flush() -> None:
    """Yield to the event loop until the last emitted reply is written to the socket."""
    eventlet.sleep(0)
    eventlet.sleep(0)


def run_in_thread[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Call `function` on a native thread, so that the event loop continues to receive messages."""
    return tpool.execute(function, *args)


def _enable_ping_replies(connection: Any) -> None:
    """Unity sends the pings, as clients did before Engine.IO 4, and the current server ignores them."""
    receive_other_packet = connection.receive

    def receive_packet(received_packet: Any) -> None:
        if received_packet.packet_type == packet.PING:
            connection.send(packet.Packet(packet.PONG))
        else:
            receive_other_packet(received_packet)

    connection.receive = receive_packet


def _restrict_host_header(app: WSGIApplication) -> WSGIApplication:
    """Prevent DNS rebinding, in which a site resolves its own name to 127.0.0.1 to pass the same-origin check."""

    def handle_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        hostname = urlsplit("//" + environ.get("HTTP_HOST", "localhost")).hostname or ""
        if hostname == "localhost" or _is_ip_address(hostname):
            return app(environ, start_response)
        start_response("403 Forbidden", [("Content-Type", "text/plain")])
        return [b"Use localhost, or this computer's IP address.\n"]

    return handle_request


def _is_ip_address(hostname: str) -> bool:
    try:
        ipaddress.ip_address(hostname)
    except ValueError:
        return False
    return True


def _apply_websocket_mask(data: bytes, mask: tuple[int, ...], length: int | None = None, offset: int = 0) -> bytes:
    """Unmask with one big-integer XOR. eventlet's loop over bytes takes 4 ms for a camera frame."""
    size = len(data)
    start = offset % 4
    key = (bytes(mask) * (size // 4 + 2))[start : start + size]
    return (int.from_bytes(data, "little") ^ int.from_bytes(key, "little")).to_bytes(size, "little")


class _ClientPacket(socketio.packet.Packet):
    """python-socketio would dispatch a client's event named "connect" or "disconnect" to the lifecycle handler."""

    data: Any

    def decode(self, encoded_packet: Any) -> Any:
        attachment_count = super().decode(encoded_packet)
        if isinstance(self.data, list) and self.data and self.data[0] in socketio.Server.reserved_events:
            self.data[0] = "reserved"  # has no handler, so it is ignored like any unknown event
        return attachment_count


class _QuickAckSocket(greenio.GreenSocket):
    """Disables delayed ACKs. Unity sends a frame in 1 KB fragments, and waits for the first to be acknowledged.

    Linux delays that ACK by 40 ms, and clears TCP_QUICKACK after each read. A listener of this class accepts
    connections of this class.
    """

    _buffer = b""

    def recv(self, size: int, flags: int = 0) -> bytes:
        if not self._buffer:  # eventlet reads each fragment in four calls, which one system call serves
            self._buffer = super().recv(max(size, RECEIVE_BUFFER_BYTES), flags)
            if hasattr(socket, "TCP_QUICKACK"):
                self.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        data = self._buffer[:size]
        self._buffer = self._buffer[size:]
        return data


class _NullLog:
    def write(self, text: str) -> None:
        """Discard eventlet's start-up message."""

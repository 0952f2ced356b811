"""A link on loopback that can be slowed down or cut."""

import socket
import threading
import time
from contextlib import suppress


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Relay:
    """Passes `address` on to a port. All its connections share `mbps` in each direction."""

    def __init__(self, port, mbps=float("inf")):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._port, self.mbps, self._open = port, mbps, []
        self._free_at, self._lock = {"up": 0.0, "down": 0.0}, threading.Lock()
        self.is_cut, self.refused = False, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                far = socket.socket()
                if self.is_cut or far.connect_ex(("127.0.0.1", self._port)):
                    self.refused += 1
                    near.close(), far.close()
                    continue
                self._open += [near, far]
                for ends in ((near, far, "up"), (far, near, "down")):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, way):
        with suppress(OSError):
            while data := source.recv(2**14):
                with self._lock:
                    start = max(self._free_at[way], time.monotonic())
                    self._free_at[way] = due = start + 8e-6 * len(data) / self.mbps
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()

    def cut(self):
        self.is_cut, self.refused = True, 0
        for end in self._open:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

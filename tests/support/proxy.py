"""A loopback proxy in front of a test's Redis, which can lose replies."""

import contextlib
import select
import socket
import threading


class LossyProxy:
    """While `loses_replies` is set, a batch gets through and its connection is then cut."""

    def __init__(self, redis_port):
        self.loses_replies = False
        self.lost_replies = 0
        self._redis_port = redis_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        upstream = socket.create_connection(("127.0.0.1", self._redis_port))
        sent_batch = False
        with client, upstream, contextlib.suppress(OSError):
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                if source is client:
                    sent_batch |= b"ZADD" in data
                    upstream.sendall(data)
                elif sent_batch and self.loses_replies:
                    self.lost_replies += 1
                    return
                else:
                    client.sendall(data)

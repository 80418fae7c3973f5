"""The place where one signal goes: what it is called, whose account it is, and how long to keep trying it."""

from __future__ import annotations

import functools
import hashlib
import os
import random
import re
import time
from collections.abc import Callable

from opentelemetry.util.re import parse_env_headers

from .._messages import CommandError
from . import exporters
from .exporters import Signal, otlp_variable, without_credentials
from .transports import DeliveryError, GrpcTransport, HttpTransport, Receipt, TransientError

_MOST_ATTEMPTS = 10  # at one request
_LONGEST_WAIT_S = 120.0  # for one request, at the endpoint's wish: twice the minute by which rates are often limited


class Endpoint:
    """The place where the OTEL_* variables say that one signal goes."""

    def __init__(self, signal: Signal, exporter_name: str) -> None:
        self._signal = signal
        self._url = re.sub(rf"(/v1/{signal})?/*(?=$|\?)", "", exporters.endpoint(signal))  # however it was spelt
        self.name = without_credentials(self._url)
        self._headers = parse_env_headers(os.environ.get(otlp_variable(signal, "HEADERS"), ""), liberal=True)
        exporter_class = exporters.load(signal, exporter_name)
        transport_class = GrpcTransport if exporter_name == exporters.OTLP_EXPORTERS["grpc"] else HttpTransport
        try:
            self._transport = transport_class(signal, exporter_class)
        except Exception as error:  # the exporters have no common class for a bad setting
            raise CommandError(f"cannot set up the exporter of {signal}: {error}") from error

    @property
    def identity(self) -> str:
        """A file name that differs for each signal, URL and account. Cursors on users' disks are kept under it."""
        certificate = os.environ.get(otlp_variable(self._signal, "CLIENT_CERTIFICATE"), "")
        account = ascii((sorted(self._headers.items()), certificate))
        return f"{_fingerprint(self._url, account)}.{self._signal}"

    @property
    def is_datadog(self) -> bool:
        return "dd-api-key" in self._headers

    def send(self, request: bytes, wait: Callable[[float, str], None] | None = None) -> Receipt:
        """Sends a request, and tries again after a transient failure if there is a way to wait.

        Args:
            request: An encoded export request of the signal.
            wait: Sleeps for some seconds, and is told why.

        Raises:
            DeliveryError: If the request was not acknowledged.
        """
        deadline = time.monotonic() + self._transport.timeout_s
        attempt, patience_s = 0, _LONGEST_WAIT_S
        while True:
            attempt += 1
            try:
                return self._transport.send(request)
            except TransientError as error:
                if not wait or attempt == _MOST_ATTEMPTS:
                    raise
                if error.delay_s is None:
                    wait_s = 2 ** (attempt - 1) * random.uniform(0.8, 1.2)
                    if time.monotonic() + wait_s > deadline:
                        raise
                else:
                    wait_s = max(error.delay_s, 0.1 * attempt)  # or a wait of 0 would use up the attempts at once
                    if wait_s > patience_s:
                        wish = f"it asks for a wait of {wait_s:,.0f} s, and the limit is {_LONGEST_WAIT_S:.0f} s in all"
                        raise DeliveryError(f"{error}; {wish}") from error
                    patience_s -= wait_s
                    deadline += wait_s
                wait(wait_s, str(error))

    def close(self) -> None:
        """Closes the connection."""
        self._transport.close()


@functools.cache
def _fingerprint(url: str, account: str) -> str:
    """Hashes text that may hold a credential, with a hash made for passwords: slow, and costly in memory."""
    place = re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)  # fixed for good, unlike how a URL is shown
    salt = f"matcha upload {place!a}".encode()
    return hashlib.scrypt(ascii((url, account)).encode(), salt=salt, n=2**14, r=8, p=5, dklen=6).hex()

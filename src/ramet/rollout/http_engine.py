"""The control routes of a `ramet serve --enable-control`, as a `WeightSender` needs them."""

import json
import uuid
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from ramet.api.errors import EngineError
from ramet.protocol.control import TRAINER_HEADER
from ramet.protocol.errors import message_in


class HttpEngine:
    def __init__(self, url: str, api_key: str | None = None, timeout: float = 1800.0) -> None:
        self._url, self._timeout = url.rstrip("/"), timeout
        self._headers = {"Content-Type": "application/json", TRAINER_HEADER: uuid.uuid4().hex}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._opener = build_opener(ProxyHandler({}))  # Broadcasts need a direct way anyhow.

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post("/init_weight_transfer_engine", init_info=init_info)

    def start_weight_update(self) -> None:
        self._post("/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post("/update_weights", update_info=update_info)

    def finish_weight_update(self, weight_version: str | None = None) -> str:
        reply = self._post("/finish_weight_update", weight_version=weight_version)
        return str(reply["weight_version"])

    def _post(self, route: str, **body: Any) -> Any:
        url = self._url + route
        try:
            request = Request(url, json.dumps(body).encode(), self._headers)
            with self._opener.open(request, timeout=self._timeout) as reply:
                return json.load(reply)
        except HTTPError as error:
            raise EngineError(f"{url} answered {error.code}: {message_in(error.read())}") from None
        except OSError as error:
            raise EngineError(f"cannot reach {url}: {error}") from None

"""The Feedback call, and the gauges of how right each version has been."""

import asyncio
import logging
import sqlite3
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from conceptserve.decisions.indexing import Index, why_no_index
from conceptserve.decisions.ledger import Ledger, Totals
from conceptserve.decisions.outcomes import Answer
from conceptserve.errors import (
    InvalidInputError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
    quoted,
)
from conceptserve.protocol.feedback_requests import check_feedback_size
from conceptserve.protocol.headers import REQUEST_ID_PATTERN
from conceptserve.results import FeedbackReceipt
from conceptserve.server.models.catalog import Catalog
from conceptserve.server.models.versions import LoadedVersions
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry.calls import Call
from conceptserve.server.telemetry.metrics import Metrics
from conceptserve.v1 import prediction_pb2 as pb

_MAX_CALLS = 256
# Before each attempt. Another worker may have answered a moment ago, and not yet written it down.
_PAUSES = (0, 0.15, 0.35, 0.5)
_GAUGES = {
    "outcomes": "Decisions whose true outcome is known.",
    "correct": "Those whose class, or whole set of labels, was right.",
    "accuracy": "feedback_correct divided by feedback_outcomes.",
    "absolute_error": "The sum of the absolute errors of a regression model's outcomes.",
    "squared_error": "The sum of their squares.",
}

log = logging.getLogger(__name__)


class FeedbackDesk(Collector):
    """`receive` is for the event loop, and any thread may call `collect`.

    The figures are gauges, since a correction can lower them. They are read from the ledger, so
    they survive a restart and every worker reports the same ones.
    """

    def __init__(self, catalog: Catalog, settings: Settings, metrics: Metrics) -> None:
        """Any decision log must exist already. Each decision is to be added to `index`."""
        self._catalog = catalog
        decisions, window = settings.decision_log, settings.feedback_window
        self._obstacle = why_no_index(decisions, window)
        self.index = None
        if decisions and not self._obstacle:
            self.index = Index(decisions, window, metrics.count_decisions)
        elif decisions:
            log.info("feedback is off, since this server %s", self._obstacle)
        path = self.index.path if self.index else None
        # Two connections, so that a scrape never waits for a write.
        self._writer = Ledger(path, durable=True) if path else None
        self._reader = Ledger(path) if path else None
        self._thread = ThreadPoolExecutor(1, "feedback")
        self._calls = 0

    async def receive(self, request: pb.FeedbackRequest, call: Call) -> pb.FeedbackResponse:
        if self._obstacle:
            raise InvalidInputError(f"got feedback, but this server {self._obstacle}")
        self._catalog.model(request.model, call)
        index = request.index if request.HasField("index") else None
        arguments = call.model, request.request_id, index, *_outcome(request, call)
        if self._calls >= _MAX_CALLS:
            raise OverloadedError(f"the server is storing its limit of {_MAX_CALLS} outcomes")
        self._calls += 1
        try:
            loop = asyncio.get_running_loop()
            for pause in _PAUSES:
                await asyncio.sleep(pause)
                try:
                    receipt = await loop.run_in_executor(self._thread, self._record, *arguments)
                    break
                except NotFoundError:
                    if pause == _PAUSES[-1]:
                        raise
        finally:
            self._calls -= 1
        call.version = receipt.version
        return pb.FeedbackResponse(**vars(receipt))

    def collect(self) -> Iterable[GaugeMetricFamily]:
        gauges = {
            name: GaugeMetricFamily(
                f"conceptserve_feedback_{name}", text, labels=["model", "version"]
            )
            for name, text in _GAUGES.items()
        }
        for one in self._totals():
            values: dict[str, float] = {"outcomes": one.outcomes}
            if one.is_regression:
                values |= {"absolute_error": one.absolute_error, "squared_error": one.squared_error}
            else:
                values["correct"] = one.correct
                values |= {"accuracy": one.correct / one.outcomes} if one.outcomes else {}
            for name, value in values.items():
                gauges[name].add_metric([one.model, str(one.version)], value)
        return gauges.values()

    def close(self) -> None:
        """Call once no requests remain. It waits for a write in progress."""
        self._thread.shutdown()
        ledgers, self._reader = (self._writer, self._reader), None
        if self.index:
            self.index.close()
        for ledger in filter(None, ledgers):
            ledger.close()

    def _record(
        self, model: str, request_id: str, index: int | None, field: str, outcome: Answer
    ) -> FeedbackReceipt:
        assert self.index
        assert self._writer
        try:
            self.index.flush()  # first, or an earlier decision with this id would get the outcome
            return self._writer.record(model, request_id, index, field, outcome)
        except (sqlite3.Error, OSError) as error:
            log.error("can't keep an outcome in %s: %s", self._writer.path, error)
            raise UnavailableError(
                "the outcome can't be stored; the server's log says why"
            ) from None

    def _totals(self) -> Iterable[Totals]:
        """Of the versions that are still in the directory, so that the series don't pile up."""
        with suppress(sqlite3.Error, OSError):  # the next write logs the reason
            if (reader := self._reader) and reader.path.exists():
                models = self._catalog.models
                latest = {
                    (one.model, one.version): one
                    for one in reader.totals()
                    if one.model in models and _is_served(one, models[one.model])
                }
                return latest.values()
        return []


def _is_served(totals: Totals, model: LoadedVersions) -> bool:
    """A bundle that reuses a number doesn't inherit the old one's figures."""
    if loaded := model.loaded.get(totals.version):
        return loaded.bundle.sha256 == totals.sha256
    return totals.version in model.versions


def _outcome(request: pb.FeedbackRequest, call: Call) -> tuple[str, Answer]:
    """The field that holds it, and its value."""
    check_feedback_size(call.size)
    if not REQUEST_ID_PATTERN.fullmatch(request.request_id):
        raise InvalidInputError(
            f"request_id: got {quoted(request.request_id)}; expected the id in a prediction's "
            "reply, of up to 128 ASCII characters with no spaces. A call with any other id is "
            "logged under the one in its reply's x-request-id header or trailer"
        )
    if (field := request.WhichOneof("outcome")) is None:
        raise InvalidInputError("got no outcome; expected one of 'label', 'labels' and 'value'")
    return field, list(request.labels.values) if field == "labels" else getattr(request, field)

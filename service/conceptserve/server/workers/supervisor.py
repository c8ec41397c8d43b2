"""Keeping the workers running, and answering the metrics port for all of them."""

import logging
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from time import monotonic

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from conceptserve.bundle.directory import find_models
from conceptserve.errors import ConceptServeError, InvalidInputError
from conceptserve.runtime.devices import visible_gpus
from conceptserve.server.mirroring import mirroring
from conceptserve.server.ports import Addresses, address, http_url, reserve_port
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry.logs import logging_to_stderr
from conceptserve.server.telemetry.monitoring import MonitoringServer
from conceptserve.server.transports.credentials import Credentials, warn_if_exposed
from conceptserve.server.transports.hosts import metrics_host_check
from conceptserve.server.workers.handle import Worker
from conceptserve.server.workers.reports import merge_metrics

_TICK_SECONDS = 0.05
_ANSWER_SECONDS = 2  # after this, a scrape uses the worker's previous report
_MIN_SILENCE_SECONDS = 10  # a worker can't report while Python starts or a large model loads
_MAX_BACKOFF_SECONDS = 30

log = logging.getLogger(__name__)


def supervise(settings: Settings) -> None:
    """Runs `settings.workers` worker processes until SIGINT or SIGTERM."""
    if sys.platform != "linux":
        raise InvalidInputError(
            f"--workers: got {settings.workers}; only Linux shares a port's connections between "
            "processes, so expected 1"
        )
    with ExitStack() as stack:
        stack.enter_context(logging_to_stderr(settings, lambda: None))
        registry = CollectorRegistry()
        settings = stack.enter_context(mirroring(settings, registry))  # one copy for all workers
        find_models(settings.directory, settings.model_name)
        Credentials(settings)
        warn_if_exposed(settings)
        host = settings.host
        grpc_port = stack.enter_context(reserve_port(host, settings.grpc_port, "--grpc-port"))
        http_port, url = 0, ""
        if settings.http:
            http_port = stack.enter_context(reserve_port(host, settings.http_port, "--http-port"))
            url = http_url(settings, http_port)
        pool = WorkerPool(replace(settings, grpc_port=grpc_port, http_port=http_port))
        registry.register(pool)
        monitoring = MonitoringServer(registry, pool, settings, metrics_host_check(settings))
        stack.callback(monitoring.stop)

        def on_signal(number: int, _: object) -> None:
            if pool.stopping and number == signal.SIGINT:  # a second Ctrl-C exits at once
                pool.kill()
                os._exit(130)
            pool.stopping = True

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        stack.callback(pool.kill)
        pool.run(Addresses(address(host, grpc_port), monitoring.url, url))


class WorkerPool(Collector):
    """Call `run` on the main thread. Any thread may call `ready`, `fault` and `collect`."""

    def __init__(self, settings: Settings) -> None:
        self.stopping = False
        self._settings = settings
        self._gpus = [] if settings.device == "cpu" else visible_gpus()
        self._workers: list[Worker] = []
        self._start_times: list[float] = []  # when each missing worker is to start
        self._backoff = 0.0
        self._exited_counts: list[Metric] = []  # kept so that no counter ever decreases
        self._restarts = 0
        self._served_at: float | None = None  # when a worker was last seen ready
        self._lock = threading.Lock()  # so that a worker's counts are added exactly once

    def run(self, addresses: Addresses) -> None:
        self._start_times = [0.0] * self._settings.workers
        while not self.stopping:
            for worker in self._reap():
                if self._served_at is None:  # a restart wouldn't fix a startup error
                    raise ConceptServeError(worker.exit_reason(" during startup"))
                self._replace(worker)
            while self._start_times and self._start_times[0] <= monotonic():
                self._start()
            ready = [worker.report.ready for worker in self._workers]
            if self._served_at is None and all(ready):
                log.info("%s, with %d workers", addresses.ready_message(), len(ready))
                self._served_at = monotonic()
            elif self._served_at is not None and any(ready):
                self._served_at = monotonic()
            time.sleep(_TICK_SECONDS)
        self._stop()

    def kill(self) -> None:
        for worker in self._workers:
            worker.process.kill()

    def ready(self) -> bool:
        serving = self._served_at is not None and not self.stopping
        return serving and any(worker.report.ready for worker in self._workers)

    def fault(self) -> str:
        seconds = self._settings.stall_seconds
        if self._served_at and not self.stopping and monotonic() - self._served_at > seconds:
            return f"no worker has been ready for {seconds:g} s"
        return ""

    def collect(self) -> list[Metric]:
        with self._lock:
            for worker in (workers := self._workers):
                worker.ask_for_gauges()
            deadline = monotonic() + _ANSWER_SECONDS
            for worker in workers:
                worker.answered.wait(max(deadline - monotonic(), 0))
            reported = (family for w in workers for family in (*w.report.counts, *w.gauges))
            merged = merge_metrics([*self._exited_counts, *reported])
        ready = sum(worker.report.ready for worker in workers)
        ours = [
            GaugeMetricFamily("conceptserve_ready", "1 while /readyz succeeds.", self.ready()),
            GaugeMetricFamily("conceptserve_alive", "1 while /healthz succeeds.", not self.fault()),
            GaugeMetricFamily("conceptserve_workers", "Worker processes that are ready.", ready),
            CounterMetricFamily(
                "conceptserve_worker_restarts", "Workers that died or stalled.", self._restarts
            ),
        ]
        return list({family.name: family for family in (*merged, *ours)}.values())  # ours win

    def _reap(self) -> list[Worker]:
        """Kills the workers that need a restart. Removes and returns those that have exited."""
        limit = max(self._settings.stall_seconds, _MIN_SILENCE_SECONDS)
        for worker in self._workers:
            silent = monotonic() - worker.last_report_at > limit
            if fault := worker.report.fault or (silent and f"it was silent for {limit:g} s"):
                worker.error = f"a worker was killed, since {fault}"
                worker.process.kill()
        if ended := [worker for worker in self._workers if worker.has_ended()]:
            with self._lock:
                counts = (family for worker in ended for family in worker.report.counts)
                self._exited_counts = merge_metrics([*self._exited_counts, *counts])
                self._workers = [worker for worker in self._workers if worker not in ended]
                for worker in ended:
                    worker.close()
        return ended

    def _start(self) -> None:
        taken = [worker.gpu for worker in self._workers]
        gpu = min(self._gpus, key=taken.count, default=None)
        try:
            self._workers = [*self._workers, Worker(self._settings, gpu)]
        except OSError as error:  # such as a lack of memory; the other workers keep serving
            if self._served_at is None:
                raise
            log.error("can't start a worker: %s", error)
            self._start_times = sorted([*self._start_times, monotonic() + _MAX_BACKOFF_SECONDS])
        self._start_times.pop(0)

    def _replace(self, worker: Worker) -> None:
        doubled = min(max(2 * self._backoff, 0.5), _MAX_BACKOFF_SECONDS)
        self._backoff = 0 if worker.was_ready else doubled
        self._start_times = sorted([*self._start_times, monotonic() + self._backoff])
        self._restarts += 1
        log.error("%s; starting another", worker.exit_reason(), extra={"pid": worker.process.pid})

    def _stop(self) -> None:
        log.info("stopping")
        for worker in self._workers:
            worker.process.terminate()
        failed = []
        while self._workers:
            failed += [w for w in self._reap() if w.was_ready and w.process.returncode]
            time.sleep(_TICK_SECONDS)
        if failed:
            raise ConceptServeError(failed[0].exit_reason())
        log.info("stopped")

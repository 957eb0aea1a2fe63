"""A worker process: serves one receiver on a listening socket."""

import ctypes
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection as Pipe

import uvloop

from novo_adapters._support import KIB, MIB
from novo_receiver.app import Receiver
from novo_receiver.errors import SettingsError
from novo_receiver.limits import Limits
from novo_receiver.memory_limit import divide_among_workers
from novo_receiver.server.http_server import HttpServer
from novo_receiver.server.loading import load_receiver
from novo_receiver.server.logs import configure_logging, set_drop_callback
from novo_receiver.server.watchdog import schedule_exit_after_cleanup
from novo_receiver.settings import find_misspelled_variables
from novo_receiver.telemetry.log import log

METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

# Parameters of glibc's `mallopt`
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8


async def serve_until_stopped(
    receiver: Receiver, listener: socket.socket, on_started: Callable[[], None] = lambda: None
) -> None:
    for warning in find_misspelled_variables():
        log(logging.WARNING, "unknown_setting", cause=warning)
    if METRICS_DIRECTORY_VARIABLE in os.environ:
        _export_metrics(receiver)
    components = receiver._components
    _tune_allocator(components.settings.limits)
    _tune_interpreter()
    server = HttpServer(receiver, components.settings.limits, on_started, components.begin_shutdown)
    # uvicorn re-raises the signal after its shutdown. The default handler would then skip the receiver's cleanup.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, server.handle_exit)
    await server.serve([listener])


def run_worker(worker_count: int, listener: socket.socket, heartbeat_pipe: Pipe) -> None:
    """The entry point of a supervised worker process."""
    for signal_number in (signal.SIGINT, signal.SIGHUP):  # The supervisor also receives and handles these.
        signal.signal(signal_number, lambda *_: None)
    try:
        with divide_among_workers(worker_count):
            receiver = load_receiver(None)
        configure_logging(receiver._components.settings.limits)
        uvloop.run(_check_and_serve(receiver, listener, heartbeat_pipe))
    except SettingsError as error:
        configure_logging(Limits())
        log(logging.ERROR, "settings_wrong", cause=str(error))
        sys.exit(1)


async def _check_and_serve(receiver: Receiver, listener: socket.socket, heartbeat_pipe: Pipe) -> None:
    limits = receiver._components.settings.limits

    def report_ready() -> None:
        log(logging.INFO, "worker_ready", pid=os.getpid())
        arguments = (heartbeat_pipe, limits.worker_heartbeat_interval)
        threading.Thread(target=_send_heartbeats, args=arguments, daemon=True).start()

    try:
        async with receiver:
            await receiver._components.health.check_before_start()
            await serve_until_stopped(receiver, listener, report_ready)
    finally:
        schedule_exit_after_cleanup(limits)


def _send_heartbeats(heartbeat_pipe: Pipe, interval: float) -> None:
    with suppress(BrokenPipeError):
        while True:
            heartbeat_pipe.send_bytes(b"alive")
            time.sleep(interval)
    os.kill(os.getpid(), signal.SIGTERM)  # The supervisor has died. Release the port for its replacement.


def _export_metrics(receiver: Receiver) -> None:
    from prometheus_client import CollectorRegistry, Counter

    registry = CollectorRegistry()  # Values are written to files, which the parent process aggregates.
    receiver.export_metrics(registry)
    dropped_lines = Counter(
        "novo_receiver_log_lines_dropped", "Log lines that could not be written.", registry=registry
    )
    set_drop_callback(dropped_lines.inc)


def _tune_allocator(limits: Limits) -> None:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # Only glibc has it.
    if mallopt and limits.memory_limit is not None:
        mallopt(M_ARENA_MAX, 2)  # Each arena keeps its own free blocks, and the default is eight for each core.
    if limits.reuse_freed_memory:
        # Freeing a large block raises glibc's mmap threshold, so smaller blocks are reused instead of remapped.
        bytes(16 * MIB)
    elif mallopt:
        mallopt(M_MMAP_THRESHOLD, 512 * KIB)  # A larger block returns to the kernel as soon as it is freed.


def _tune_interpreter() -> None:
    gc.set_threshold(20_000)  # Reference counting frees most objects of a delivery.
    sys.setswitchinterval(0.0002)  # An I/O thread may wait this long for the GIL after each system call.
    gc.freeze()  # Exclude the long-lived objects of startup from collections.

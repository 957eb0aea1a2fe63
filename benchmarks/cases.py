"""The benchmark cases. Adjacent cases with the same set-up share their servers."""

from dataclasses import dataclass
from typing import Literal

from novo_adapters._support import GIB, KIB, MIB


@dataclass(frozen=True)
class Setup:
    store: Literal["directory", "minio", "minio with latency"] = "directory"
    origin_latency: bool = False
    origin_ranges: bool = True
    origin_keep_alive: bool = True
    workers: int = 1
    # The peers have no such choices.
    ledger: Literal["sqlite", "postgres"] = "sqlite"
    app: Literal["plain", "subclassed", "mounted"] = "plain"


DIRECTORY = Setup()
MINIO = Setup(store="minio")
ORIGIN_WITH_LATENCY = Setup(origin_latency=True)
ORIGIN_WITHOUT_RANGES = Setup(origin_latency=True, origin_ranges=False)
ORIGIN_WITHOUT_KEEP_ALIVE = Setup(origin_latency=True, origin_keep_alive=False)
MINIO_WITH_LATENCY = Setup(store="minio with latency")
BOTH_WITH_LATENCY = Setup(store="minio with latency", origin_latency=True)


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    size: int
    concurrency: int
    goal: str = ""
    setup: Setup = DIRECTORY
    action: Literal["deliver", "redeliver", "read"] = "deliver"
    runs: int = 1
    rounds: int = 3


def build_loopback_cases(label: str, setup: Setup, goal: str) -> list[Case]:
    return [
        Case(f"{label}: 256 KiB text, concurrency 16", "text", 256 * KIB, 16, goal, setup),
        Case(f"{label}: 1.5 MiB text, concurrency 8", "text", 1536 * KIB, 8, goal, setup),
        Case(f"{label}: 7 MiB text, concurrency 4", "text", 7 * MIB, 4, goal, setup),
        Case(f"{label}: 256 KiB base64, concurrency 16", "base64", 256 * KIB, 16, goal, setup),
        Case(f"{label}: 1.5 MiB base64, concurrency 8", "base64", 1536 * KIB, 8, goal, setup),
        Case(f"{label}: 5 MiB base64, concurrency 4", "base64", 5 * MIB, 4, goal, setup),
        Case(f"{label}: 1 MiB by URL, concurrency 8", "url", MIB, 8, goal, setup),
        Case(f"{label}: 20 MiB by URL, concurrency 4", "url", 20 * MIB, 4, goal, setup),
        Case(f"{label}: 256 MiB by URL", "url", 256 * MIB, 1, goal, setup),
    ]


DEFAULT_CASES = [
    Case("Latency: 1.5 MiB by URL", "url", 1536 * KIB, 1, "1.5x", ORIGIN_WITH_LATENCY),
    Case("Latency: 3 MiB by URL", "url", 3 * MIB, 1, "2x", ORIGIN_WITH_LATENCY),
    Case("Latency: 7 MiB by URL", "url", 7 * MIB, 1, "2.5x", ORIGIN_WITH_LATENCY),
    Case("Latency: 20 MiB by URL", "url", 20 * MIB, 1, "3x", ORIGIN_WITH_LATENCY),
    # A peer needs ten seconds for each of these, and the proxy's rate keeps that time steady.
    Case("Latency: 256 MiB by URL", "url", 256 * MIB, 1, "5x", ORIGIN_WITH_LATENCY, rounds=2),
    Case("Latency: 1.5 MiB by URL to MinIO", "url", 1536 * KIB, 1, "1.25x", BOTH_WITH_LATENCY),
    Case("Latency: 3 MiB by URL to MinIO", "url", 3 * MIB, 1, "1.5x", BOTH_WITH_LATENCY),
    Case("Latency: 7 MiB by URL to MinIO", "url", 7 * MIB, 1, "1.6x", BOTH_WITH_LATENCY),
    Case("Latency: 256 MiB by URL to MinIO", "url", 256 * MIB, 1, "3x", BOTH_WITH_LATENCY, rounds=2),
    Case("Latency: reading a 32 MiB link from MinIO", "url", 32 * MIB, 1, "1x", MINIO_WITH_LATENCY, "read"),
    Case("Latency: reading a 4 KiB link from MinIO", "text", 4 * KIB, 1, "One round trip", MINIO_WITH_LATENCY, "read"),
    *build_loopback_cases("Directory", DIRECTORY, "2x"),
    Case("Directory: 4 KiB text, concurrency 32", "text", 4 * KIB, 32, "0.75x"),
    Case("Directory: 60 KiB text, concurrency 16", "text", 60 * KIB, 16, "1x"),
    Case("Directory: 60 KiB text, concurrency 1", "text", 60 * KIB, 1, "1x FastAPI"),
    Case("Directory: reading a 4 KiB link, concurrency 32", "text", 4 * KIB, 32, "0.5x", action="read"),
    Case("Directory: redeliveries, concurrency 32", "text", 4 * KIB, 32, action="redeliver"),
    *build_loopback_cases("MinIO", MINIO, "1.5x"),
]

WIDE_CASES = [
    Case("Latency: 300 KiB by URL", "url", 300 * KIB, 1, setup=ORIGIN_WITH_LATENCY),
    Case("Latency: 700 KiB by URL", "url", 700 * KIB, 1, setup=ORIGIN_WITH_LATENCY),
    Case("Latency: 2.2 MiB by URL, concurrency 8", "url", 2253 * KIB, 8, setup=ORIGIN_WITH_LATENCY),
    Case("Latency: 5 MiB by URL", "url", 5 * MIB, 1, setup=ORIGIN_WITH_LATENCY),
    Case("Latency: 12 MiB by URL", "url", 12 * MIB, 1, setup=ORIGIN_WITH_LATENCY),
    Case("Latency: 45 MiB by URL, concurrency 4", "url", 45 * MIB, 4, setup=ORIGIN_WITH_LATENCY, rounds=2),
    Case("Latency: 1.5 MiB by URL, new connections", "url", 1536 * KIB, 1, setup=ORIGIN_WITHOUT_KEEP_ALIVE),
    Case("Latency: 7 MiB by URL, new connections", "url", 7 * MIB, 1, setup=ORIGIN_WITHOUT_KEEP_ALIVE),
    Case("Latency: 3 MiB by URL, Range ignored", "url", 3 * MIB, 1, "1x", ORIGIN_WITHOUT_RANGES),
    Case("Latency: 20 MiB by URL, Range ignored", "url", 20 * MIB, 1, "1x", ORIGIN_WITHOUT_RANGES, rounds=2),
    Case("Latency: 5 MiB base64 to MinIO", "base64", 5 * MIB, 1, setup=MINIO_WITH_LATENCY),
    Case("7 MiB text, concurrency 1", "text", 7 * MIB, 1, "1x"),
    Case("300 KiB base64, concurrency 1", "base64", 300 * KIB, 1, "1x"),
    Case("256 KiB by URL, concurrency 1", "url", 256 * KIB, 1, "1x"),
    Case("700 KiB prose, concurrency 8", "prose", 700 * KIB, 8),
    Case("3 MiB \\u-escaped text, concurrency 4", "escaped", 3 * MIB, 4),
    Case("30 MiB text with emoji, concurrency 2", "emoji", 30 * MIB, 2),
    Case("1 GiB by URL", "url", GIB, 1, rounds=2),
    Case("Reading a 20 MiB link, concurrency 4", "url", 20 * MIB, 4, action="read"),
    Case("Reading a 60 KiB link, concurrency 32", "text", 60 * KIB, 32, action="read"),
    Case("Redeliveries, concurrency 1", "text", 4 * KIB, 1, action="redeliver"),
    Case("4 KiB text, concurrency 1", "text", 4 * KIB, 1),
    Case("4 KiB text over 2,000 runs", "text", 4 * KIB, 32, runs=2000),
    Case("4 KiB text, PostgreSQL ledger", "text", 4 * KIB, 32, setup=Setup(ledger="postgres")),
    Case("4 KiB text, two workers each", "text", 4 * KIB, 32, setup=Setup(workers=2)),
    Case("4 KiB text, subclass and hooks", "text", 4 * KIB, 32, setup=Setup(app="subclassed")),
    Case("4 KiB text, mounted in FastAPI", "text", 4 * KIB, 32, setup=Setup(app="mounted")),
    Case("MinIO: reading a 20 MiB link, concurrency 4", "url", 20 * MIB, 4, setup=MINIO, action="read"),
    Case("MinIO: 4 KiB text, concurrency 32", "text", 4 * KIB, 32, setup=MINIO),
]

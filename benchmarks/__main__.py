"""The product against a FastAPI and a Node receiver, in alternating rounds: `python -m benchmarks [--wide]`."""

import argparse
import hashlib
import hmac
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace

import uvloop

from benchmarks import table
from benchmarks.cases import DEFAULT_CASES, DIRECTORY, WIDE_CASES, Case
from benchmarks.contenders import OTHER, PEERS, PRODUCT, start_contenders
from benchmarks.load import make_payload
from benchmarks.origin import Origin
from benchmarks.rounds import measure_case
from novo_adapters._support import MIB

CHUNK = os.urandom(4 * MIB)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="run only the cases whose name contains one of these")
    parser.add_argument("--wide", action="store_true", help="other sizes, contents and set-ups")
    parser.add_argument("--against", metavar="PYTHON", help="also time the novo-receiver installed for PYTHON")
    parser.add_argument("--no-peers", action="store_true", help="skip FastAPI and Node")
    parser.add_argument("--rounds", type=int, help="for each case (default: 3, or 2 for the slowest cases)")
    parser.add_argument("--seconds", type=float, default=0.8, help="for each contender in each round (default: 0.8)")
    return parser.parse_args()


def select_cases(options: argparse.Namespace) -> list[Case]:
    cases = WIDE_CASES if options.wide else DEFAULT_CASES
    if options.texts:
        cases = [case for case in cases if any(text in case.name for text in options.texts)]
    if not cases:
        raise SystemExit(f"No case name contains any of {options.texts}. The names are in benchmarks/cases.py.")
    return [replace(case, rounds=options.rounds or case.rounds) for case in cases]


def select_contenders(options: argparse.Namespace) -> list[str]:
    names = []
    if not options.no_peers:
        names += PEERS
    if options.against:
        names.append(OTHER)
    return [*names, PRODUCT]


def measure_ms(operation: Callable[[], object]) -> float:
    started = time.perf_counter()
    operation()
    return (time.perf_counter() - started) * 1000


def measure_required_steps(body: bytes, size: int) -> dict[str, float]:
    """Return the milliseconds of each step that any receiver must perform, in isolation on one core."""
    chunks = [memoryview(CHUNK)[: size - start] for start in range(0, size, len(CHUNK))]

    def compute_hmac() -> None:
        hmac.digest(b"key", body, "sha256")

    def compute_digest() -> None:
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)

    with tempfile.TemporaryFile(buffering=0) as file:

        def write_and_sync() -> None:
            for chunk in chunks:
                file.write(chunk)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # as the product does
            os.fsync(file.fileno())

        steps = {"HMAC": compute_hmac, "SHA-256": compute_digest, "synced write": write_and_sync}
        return {name: min(measure_ms(step) for _ in range(2)) for name, step in steps.items()}


def describe_lower_bound(case: Case, rate: float, origin: Origin) -> str:
    body = make_payload(case.kind, case.size, origin).body
    steps = ", ".join(f"{name} {ms:.1f}" for name, ms in measure_required_steps(body, case.size).items())
    return f"{case.name}: {1000 / rate:.1f} ms per delivery. Each step in isolation, in ms: {steps}"


async def main() -> None:
    options = parse_options()
    names = select_contenders(options)
    selected_cases = select_cases(options)
    lower_bounds = []
    print(table.format_heading(names))
    for setup, cases in itertools.groupby(selected_cases, key=lambda case: case.setup):
        origin = Origin(ranges=setup.origin_ranges, keep_alive=setup.origin_keep_alive)
        await origin.start()
        with start_contenders(names, setup, origin, options.against) as started:
            for case in cases:
                for contender in started:
                    contender.reset_peak_memory()
                measured = await measure_case(case, started, origin, options.seconds)
                peak_mib = {contender.name: contender.server.memory() / MIB for contender in started}
                print(table.format_row(case, measured, peak_mib), flush=True)
                if setup == DIRECTORY and case.size >= 5 * MIB and not options.wide:
                    lower_bounds.append(describe_lower_bound(case, table.get_median_rate(measured[PRODUCT]), origin))
        await origin.close()
    print("", *lower_bounds, sep="\n")


if __name__ == "__main__":
    uvloop.run(main())

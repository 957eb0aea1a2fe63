"""What earlier downloads showed about each origin. Every observation expires, and a later download can replace it."""

import math
import time
from typing import NamedTuple

from novo_receiver.content.budget import ByteBudget
from novo_receiver.limits import Limits

NEW_CONNECTION_ROUND_TRIPS = 3  # TCP, TLS and the request


class ConnectionSpeed(NamedTuple):
    """The speed of one connection."""

    latency: float
    """The seconds from a request to its first chunk."""
    bytes_per_second: float

    def estimate_duration(self, size: int) -> float:
        """Return the seconds that a request for `size` bytes takes on a new connection."""
        return NEW_CONNECTION_ROUND_TRIPS * self.latency + size / self.bytes_per_second


class OriginProfile:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._slow_speed: ConnectionSpeed | None = None
        self._slow_until = -math.inf
        self._failed_until = -math.inf
        self._throttled_until = -math.inf

    @property
    def slow_speed(self) -> ConnectionSpeed | None:
        """The speed of one connection, if the origin offers ranges and is slow enough to need them."""
        return self._slow_speed if time.monotonic() < self._slow_until else None

    @property
    def has_failed_ranges(self) -> bool:
        return time.monotonic() < self._failed_until

    @property
    def is_throttled(self) -> bool:
        return time.monotonic() < self._throttled_until

    @property
    def max_ranges(self) -> int:
        if self.is_throttled:
            return self._limits.max_ranges_while_throttled
        return self._limits.max_ranges_per_download

    def record_slow_connection(self, speed: ConnectionSpeed) -> None:
        self._slow_speed = speed
        self._slow_until = time.monotonic() + self._limits.origin_profile_lifetime

    def clear_speed(self) -> None:
        self._slow_speed = None

    def record_range_failure(self) -> None:
        self._failed_until = time.monotonic() + self._limits.origin_profile_lifetime

    def record_range_success(self) -> None:
        if not self.is_throttled:  # Ranges that needed retries would be throttled again.
            self._failed_until = -math.inf

    def record_throttling(self) -> None:
        """Reduce range requests, to leave the origin's rate limit to whole-file requests."""
        self._throttled_until = time.monotonic() + self._limits.range_throttle_duration
        self.record_range_failure()


class OriginRegistry:
    """The state that a receiver's downloads share."""

    def __init__(self, limits: Limits) -> None:
        self.range_slots = ByteBudget(limits.max_parallel_downloads)
        """One for each download that uses ranges. The others use one connection, and never wait."""
        self._limits = limits
        self._profiles: dict[str, OriginProfile] = {}  # least recently used first

    def get_profile(self, url: str) -> OriginProfile:
        origin = _get_origin(url)
        profile = self._profiles.pop(origin, None) or OriginProfile(self._limits)
        self._profiles[origin] = profile
        if len(self._profiles) > self._limits.max_origin_profiles:
            del self._profiles[next(iter(self._profiles))]
        return profile


def _get_origin(url: str) -> str:
    """Return the scheme and authority. `url` may be invalid, which its request reports."""
    scheme, _, remainder = url.partition("://")
    authority = remainder.partition("/")[0].partition("?")[0]
    return f"{scheme}://{authority}"

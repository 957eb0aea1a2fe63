"""Timeouts, intervals and sizes of `FsspecAdapter`. They are not public: only tests replace them."""

from dataclasses import dataclass

from novo_adapters._support import MIB


@dataclass(frozen=True, kw_only=True)
class AdapterLimits:
    """Durations are in seconds."""

    idle_timeout: float = 15
    """The maximum time that a store operation may make no progress."""
    socket_timeout: float = 15
    """The read timeout of the GCS and Azure HTTP clients."""
    cleanup_timeout: float = 2
    """How long a failed operation waits for its cleanup."""
    history_timeout: float = 2
    """How long a `Volume` waits for its `histories`."""
    commit_timeout: float = 600
    """Added to `idle_timeout` for a multipart commit, whose progress the SDKs do not report."""
    part_retry_timeout: float = 3
    """How long a failed part or commit is retried."""
    client_renewal_interval: float = 2
    """The minimum age of an S3 client before it is replaced. Creating one blocks the event loop."""
    sweep_interval: float = 3600
    max_staged_file_age: float = 24 * 3600
    """`Sweeper` deletes a staged file that has not been modified for this long."""

    read_batch_split_delay: float = 0.005
    """After this long, each remaining read of a batch gets its own thread."""
    listing_page_size: int = 1000
    max_single_request_bytes: int = 8 * MIB
    """A larger file is uploaded in parts."""
    streaming_wait_timeout: float = 2
    """How long in total a request waits for a download. After it, the request is repeated with the whole file."""
    part_bytes: int = 5 * MIB
    """S3's minimum. Throughput is limited per connection, so many small parts are faster than a few large ones."""
    max_concurrent_parts: int = 8


DEFAULT_LIMITS = AdapterLimits()

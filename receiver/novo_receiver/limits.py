"""Timeouts, intervals and capacities. They are not public settings: only tests and benchmarks replace them."""

from dataclasses import dataclass

from novo_adapters._support import GIB, KIB, MIB

HOUR = 3600
DAY = 24 * HOUR


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Durations are in seconds."""

    # `memory_limit.py` lowers the capacities below to fit a memory limit. A None means that there is no such limit.
    memory_limit: int | None = None
    reuse_freed_memory: bool = True

    # Request bodies. The capacities are shared by all requests to one receiver.
    body_timeout: float = 300  # Novo's maximum request timeout
    body_idle_timeout: float = 30
    max_unverified_bytes: int = 128 * MIB
    max_verified_bytes: int = 192 * MIB
    max_spool_bytes: int = 8 * GIB

    # Parsing
    splice_threshold_bytes: int = 16 * MIB  # A smaller body is spliced only if that needs no scan.
    splice_margin_bytes: int = 16 * KIB  # The length parsed at each end of a body that is spliced without a scan.
    scan_chunk_bytes: int = 256 * KIB
    max_structure_bytes: int = 16 * MIB  # JSON outside long strings, which is parsed in one blocking call.
    base64_chunk_bytes: int = 1 * MIB

    # The memory of saves. Each store has its own budgets: one each for small, medium and large saves.
    max_save_bytes: int = 48 * MIB  # What one save buffers: a few chunks, and the parts being uploaded.
    save_size_thresholds: tuple[int, int] = (1 * MIB, 32 * MIB)  # The largest small save and medium save.
    local_save_capacities: tuple[int, ...] = (32 * MIB, 96 * MIB, 144 * MIB)
    streaming_save_capacities: tuple[int, ...] = (64 * MIB, 192 * MIB, 192 * MIB)
    total_local_save_capacities: tuple[int, ...] | None = None  # For all stores but the fallback store.
    total_streaming_save_capacities: tuple[int, ...] | None = None
    fallback_save_capacities: tuple[int, ...] | None = None  # For each tier of the fallback store.
    max_memory_waiters: int = 4096
    memory_wait_timeout: float = 300
    max_prefetches: int = 1000  # For each store. Every prefetch has a connection's buffers.
    max_total_prefetches: int | None = None
    max_prefetch_bytes: int = 4 * GIB  # Disk space, shared by all stores.

    # Outgoing requests
    http_connect_timeout: float = 4
    pooled_connection_timeout: float = 120  # NAT gateways silently drop a connection that is idle for 4 minutes.
    auth_request_timeout: float = 30  # For a request that a custom `httpx.Auth` makes.
    api_read_timeout: float = 4
    api_write_timeout: float = 30
    api_retry_timeout: float = 4
    download_idle_timeout: float = 10
    download_retry_timeout: float = 6
    max_download_retry_after: float = 30

    # Parallel range requests. A range is buffered whole, so the first three bound memory as well as connections.
    range_bytes: int = 2 * MIB
    max_ranges_per_download: int = 12
    max_parallel_downloads: int = 4
    min_range_bytes: int = 128 * KIB
    origin_profile_lifetime: float = HOUR
    max_origin_profiles: int = 256
    # After HTTP 429 or 503, no download starts range requests for this long, and the others make fewer.
    range_throttle_duration: float = 60
    max_ranges_while_throttled: int = 4
    # A connection is slow if it is below this rate after its reader has been idle for the measurement period.
    fast_download_bytes_per_second: int = 150 * MIB
    rate_measurement_period: float = 0.015
    range_grace_period: float = 0.5
    range_wait_timeout: float = 20  # Long enough for a range to reach `download_idle_timeout` and resume.
    download_keep_alive_interval: float = 5

    # Streaming stored files to clients
    max_read_bytes: int = 64 * MIB  # For each store.
    max_total_read_bytes: int | None = None
    max_read_chunk_bytes: int = 4 * MIB
    read_chunk_ttl: float = 2
    read_ahead_threshold: float = 0.5  # Chunks are read ahead for a client that consumes one within this time.
    max_read_ahead_chunks: int = 3
    busy_stream_count: int = 64
    stream_stall_timeout: float = 60
    max_blocked_streams: int = 1000
    overloaded_stream_stall_timeout: float = 2  # Applies above `max_blocked_streams`.

    # Searching stored files
    max_search_bytes: int = 128 * MIB
    search_timeout: float = 10
    """After this time or `max_search_bytes`, a search returns what it has found, with `next_offset`."""
    search_window_bytes: int = 64 * KIB  # Searched in one iteration of the event loop.
    max_concurrent_searches: int = 4  # Each has a compiled pattern, which no byte budget counts.

    # The ledger
    ledger_timeout: float = 3
    """For a delivery's calls. After it, deliveries continue without the ledger."""
    ledger_probe_interval: float = 0.5
    ledger_slow_failure_threshold: float = 0.25
    """After a failure that took longer, deliveries skip the ledger until a probe gets a response."""
    ledger_page_size: int = 500
    comparison_batch_size: int = 50_000
    """How many digests a comparison of the stores with the ledger sorts in memory, at about 80 bytes each."""
    max_backlog_records: int = 10_000
    index_sample_size: int = 5000
    """How many entries of each index are read in order to choose between them."""
    sqlite_busy_timeout: float = 5
    sqlite_recreate_delay: float = 10
    """How long a removed SQLite file may take to reappear, before a new one is created."""
    max_integrity_check_bytes: int = 4 * MIB
    """A health check reads all of a SQLite file up to this size, at most once in `integrity_check_interval`."""
    integrity_check_interval: float = 30
    max_wal_bytes: int = 32 * MIB
    wal_check_interval: float = 0.1
    compaction_idle_period: float = 5
    max_compaction_delay: float = HOUR
    max_compaction_time_fraction: float = 0.05
    """A worker pauses between compactions, so that they take at most this fraction of its time."""
    compaction_retry_delay: float = 30
    compaction_lock_timeout: float = 600
    postgres_statement_timeout: float = 60
    tombstone_retention: float = 7 * DAY
    link_name_timeout: float = 0.5
    link_name_probe_interval: float = 5

    # Leases
    lease_renewal_interval: float = 2.5
    lease_poll_interval: float = 0.05
    first_duplicate_poll_interval: float = 0.01
    max_duplicate_poll_interval: float = 0.25
    retry_lease_timeout: float = 300
    """How long a manual retry waits for a leased row."""
    delete_lease_timeout: float = 30
    delete_batch_size: int = 64

    # Stores
    save_timeout: float = 300
    """Built-in backends have shorter idle timeouts. This and `store_call_timeout` bound any other adapter."""
    min_save_bytes_per_second: int = 128 * KIB
    save_retry_budget: float = 6
    store_call_timeout: float = 60
    store_call_retry_budget: float = 2
    store_slow_failure_threshold: float = 5
    """A call that fails after this long has timed out. A probe then decides whether to retry it."""
    store_probe_wait: float = 0.5
    store_probe_interval: float = 3
    signed_url_timeout: float = 3
    link_store_timeout: float = 3
    """After this long, a link looks in the fallback store before it waits for its store any longer."""
    max_open_stores: int = 100
    max_dynamic_threads: int = 256  # Shared by all dynamic stores.
    max_threads_per_dynamic_store: int = 32
    dynamic_thread_idle_timeout: float = 1
    max_dynamic_requests: int = 512  # Concurrent requests to the buckets of all dynamic stores.
    max_requests_per_dynamic_store: int = 8
    marker_lifetime: float = 600
    marker_retry_interval: float = 1
    marker_shutdown_timeout: float = 3
    metadata_listing_timeout: float = HOUR
    checkpoint_delay: float = 1
    checkpoint_interval: float = 5
    late_write_period: float = 900
    """How long after a failed write its upload may still land."""
    late_write_check_interval: float = 5
    max_late_writes: int = 10_000
    max_held_files_listed: int = 200
    """A delete lists the fallback store only if it holds at most this many deliveries."""
    large_fallback_lifetime: float = 600
    """How long a listing that found more is trusted. Each background scan replaces its result."""
    clock_skew_margin: float = 60

    # The fallback store
    stall_timeout: float = 2
    """After this long without progress, a running attempt's content is held."""
    stall_check_interval: float = 0.1
    stuck_failure_count: int = 20
    """A held delivery is reported after this many failures, if its store is not the cause."""
    default_fallback_bytes: int = 2 * GIB
    min_free_disk_bytes: int = 512 * MIB
    fallback_usage_lifetime: float = 1
    orphan_content_timeout: float = 120
    """How long held bytes may lack a sidecar before they are removed."""
    postgres_part_timeout: float = 15
    postgres_cleanup_timeout: float = 2
    postgres_orphan_part_age: float = DAY
    postgres_orphan_scan_interval: float = HOUR
    postgres_unleased_part_age: float = 60
    """A live upload has a leased row long before this."""
    postgres_listing_page_size: int = 1000

    # Hooks
    hook_stall_threshold: float = 10
    hook_timeout: float = 300
    http_hook_timeout: float = 10
    """For one call of `before_save` over HTTP, with all its retries."""
    http_hook_min_retry_delay: float = 0.05
    http_hook_max_retry_delay: float = 0.5
    on_failure_timeout: float = 8

    # Retries
    first_retry_delay: float = 2
    max_early_retry_delay: float = 15
    early_retry_period: float = HOUR
    max_retry_delay: float = HOUR
    failed_retry_pause: float = 0.1
    """So that a large backlog which keeps failing does not occupy the whole worker."""
    holder_priority_period: float = 10
    """How long a due retry is left to the replica whose last resort has its content."""
    retry_bytes_per_slot: int = 2 * MIB

    # Background work
    run_background_jobs: bool = True
    background_poll_interval: float = 1
    background_error_delay: float = 3
    background_shutdown_timeout: float = 5
    fallback_scan_interval: float = 15
    max_scan_time_share: float = 0.01
    """A scan that takes longer is repeated less often."""
    journal_replay_interval: float = 30
    metrics_interval: float = 2
    readiness_metric_max_age: float = 30
    """Each readiness check writes to every store, so `novo_receiver_ready` reuses a result for this long."""
    expiry_interval: float = HOUR

    # Events
    event_poll_interval: float = 0.25
    event_concurrency: int = 32
    event_slow_failure_threshold: float = 3
    event_retry_delays: tuple[float, ...] = (5, 300, 1800, 2 * HOUR, 5 * HOUR, 10 * HOUR, 14 * HOUR, 20 * HOUR, DAY)
    """The schedule of Standard Webhooks."""
    event_early_retry_threshold: float = 10
    """After a success, a failed event is retried early if its next attempt is further away than this."""
    event_retention: float = 30 * DAY
    subscription_lifetime: float = DAY
    subscription_renewal_interval: float = 60
    webhook_timeout: float = 30
    webhook_body_timeout: float = 1

    # Health checks
    health_check_timeout: float = 8
    min_free_temporary_bytes: int = 16 * MIB
    doctor_comparison_timeout: float = 10

    linger_timeout: float = 5
    """How long to drain the body of a rejected request before closing its connection."""
    disconnect_watch_delay: float = 0.1
    """A delivery that has run this long gets a task that waits for its client to disconnect."""
    readiness_cache_ttl: float = 1
    """`/readyz` is unauthenticated, and every check writes to the store."""

    signed_url_ttl: int = 5 * 60
    player_signed_url_ttl: int = 12 * 60 * 60
    """Chromium's player requests every later range from the signed URL, and never renews it."""
    signed_url_grace_period: int = 5
    """The time to follow the redirect of a link that is about to expire."""
    cloud_run_max_unchunked_bytes: int = 31 * MIB
    """Cloud Run rejects an unchunked response over 32 MiB, including its headers."""

    api_body_timeout: float = 30
    """For the request bodies of the API and the console."""
    console_session_ttl: int = 12 * 60 * 60
    console_flash_ttl: int = 2 * 60
    """For the cookie that passes the result of a POST across its redirect."""
    attention_check_ttl: float = 5
    """The console's notice reuses a check of the components for this long, since each writes to every store."""
    attention_count_ttl: float = 1
    attention_max_age: float = 30
    """A result whose refresh is overdue by this much is no longer shown."""
    attention_page_timeout: float = 0.03
    """A page waits for a refresh of its notice only until the refresh has run this long."""
    attention_poll_timeout: float = 1
    max_attention_time_share: float = 0.2
    rejection_flush_interval: float = 1
    rejection_retention: float = 24 * HOUR
    rejection_notice_duration: float = HOUR
    console_max_selection_ids: int = 100
    """The rows that a delete's confirmation lists in its form, whose body may have 4 KiB. It only counts older ones."""
    console_page_size: int = 50
    console_usage_timeout: float = 5
    """For totalling a list of several pages, which is a request of its own."""
    preview_timeout: float = 2
    """Short, so that a delivery's page loads while its store is down."""

    # Connections
    keep_alive_timeout: int = 620
    """Longer than the idle timeout of load balancers, so that they close the connection first."""
    request_head_timeout: float = 60
    write_buffer_stall_timeout: float = 90
    """A link response times out sooner, so this applies to the bytes that remain in the write buffer."""
    descriptor_warning_interval: float = 60
    max_unsent_socket_bytes: int | None = None
    max_autotuned_connections: int | None = None
    """The kernel may grow the receive buffers of this many connections. Others get `fixed_receive_buffer_bytes`."""
    fixed_receive_buffer_bytes: int = 128 * KIB

    # Shutdown
    shutdown_idle_timeout: float = 1
    """How long an idle connection may still start a request."""
    shutdown_short_grace_period: float = 8
    """For requests other than deliveries. Also the window over which a request body's rate is measured."""
    shutdown_min_body_rate: int = 8 * KIB
    """In bytes per second."""
    shutdown_grace_period: int = 300
    """For deliveries. Novo's request has timed out by then."""
    shutdown_cleanup_timeout: float = 5

    # Worker processes
    supervisor_poll_interval: float = 0.05
    worker_start_timeout: float = 60
    worker_restart_delay: float = 5
    """After a worker fails to start."""
    worker_heartbeat_interval: float = 1
    worker_heartbeat_timeout: float = 30

    # Log
    max_log_buffer_bytes: int = 4 * MIB
    log_batch_interval: float = 0.05
    log_flush_timeout: float = 2
    log_rate_limit_period: float = 10
    max_log_lines_per_period: int = 100

"""A short seeded run, sequences that must keep passing, and tests of the simulation itself."""

import asyncio
from contextlib import closing, contextmanager

import pytest

from tests.simulation.deployment import send_delivery
from tests.simulation.machine import BACKGROUND_PERIOD, CALL_COUNTS, OPERATION_TIMEOUT, ReceiverMachine, run_simulation
from tests.simulation.scheduler import RESOURCES, Gate, Scheduler

SEED = 1
EXAMPLE_COUNT = 6


@contextmanager
def simulate(**configuration):
    """The machine checks its invariants after each step, and convergence at the end of the block."""
    machine = ReceiverMachine()
    try:
        machine.start(**configuration)
        yield machine
    finally:
        machine.teardown()


def test_simulation_seeded_run_keeps_guarantees():
    run_simulation(SEED, EXAMPLE_COUNT, should_shrink=False)


@pytest.mark.parametrize(("repair_outage", "pause_at"), [((), 3), (("store", "fallback"), None)])
def test_duplicate_during_or_after_failed_repair_gets_no_false_200(repair_outage, pause_at):
    with simulate() as state:
        state.redeliver_damaged_file(outage=(), is_removed=True, repair_outage=repair_outage, pause_at=pause_at)


def test_held_url_export_corrupted_is_fetched_again():
    with simulate(kind="url") as state:
        state.deliver("a", outage=("store",))
        state.damage_file("a")


def test_duplicate_of_held_delivery_with_custom_ledger_gets_same_response():
    with simulate(ledger_type="custom") as state:
        state.redeliver_during_outage("store", interval=4)


def test_delete_with_stale_record_keeps_artifact_that_reused_request_id():
    with simulate() as state:
        state.reuse_request_id(outage=(), operation="delete_record")


def test_delete_during_journal_import_stays_deleted():
    for pause_at in range(CALL_COUNTS["rebuild"]):
        with simulate() as state:
            state.begin_fault("ledger")
            state.deliver("a")
            state.kill_worker(0)
            state.end_faults()
            state.rebuild(pause_at=pause_at)
            state.delete_matching("a", worker=1)


def test_delete_right_after_ledger_outage_stays_deleted():
    with simulate() as state:
        state.deliver("a", outage=("ledger",))
        state.delete_matching("a", worker=1)


@pytest.mark.parametrize("kind", ["text", "url"])
@pytest.mark.parametrize("outage", [(), ("store", "ledger"), ("store", "fallback")])
def test_stop_at_each_call_of_delivery_loses_nothing(kind, outage):
    for pause_at in range(0, CALL_COUNTS["deliver"], 2):
        with simulate(kind=kind) as state:
            state.stop_worker_during_delivery("a", pause_at, outage)


def test_read_before_first_save_does_not_block_new_directory():
    with simulate(kind="url", ledger_type="custom") as state:
        state.deliver("a", outage=("store",), pause_at=2)
        state.verify("a")


def test_backlog_without_tombstones_does_not_restore_deleted_row():
    with simulate(kind="url", ledger_type="custom") as state:
        state.reuse_request_id(operation="deliver", outage=("store", "ledger"))
        state.redeliver_during_outage("fallback", interval=11)


@pytest.mark.parametrize("is_online", [False, True])
@pytest.mark.parametrize("outage", [(), ("ledger",)])
def test_delete_after_restore_removes_file_newer_than_backup(outage, is_online):
    with simulate() as state:
        state.roll_back_delivery(None, None, outage, BACKGROUND_PERIOD, is_online, "delete_matching")
        assert state.models["a"].is_deleted


def test_restore_before_checkpoint_with_unfinished_row_in_backup_is_detected():
    with simulate(has_before_save=True) as state:
        state.roll_back_delivery(("hook", "fallback"), 1, (), delay=0, is_online=True, operation="open_link")
        state.advance_clock(12)
        state.delete_matching("a", worker=1)
        assert state.models["a"].is_deleted


def test_restore_during_delete_gives_no_false_success():
    with simulate() as state:
        state.deliver("c")
        state.rebuild()
        state.back_up_ledger()
        state.deliver("a")
        state.advance_clock(12)
        state.delete_matching("a", pause_at=33)  # After its consistency check, and before it reads the rows.
        state.restore_ledger(is_online=True)
        state.resume_call()


def test_checkpoint_during_delete_detects_no_rollback():
    for pause_at in range(19, 22):  # One of these calls follows the delete's lease, and precedes its tombstone.
        with simulate() as state:
            state.deliver("a")
            state.delete_record("a", worker=1, pause_at=pause_at)
            state.advance_clock(1)
            state.resume_call()
            state.advance_clock(1)
            assert state.models["a"].is_deleted


def test_journal_entry_without_file_or_tombstone_gives_no_false_200():
    with simulate() as state:
        state.deliver("a", outage=("ledger",))
        state.damage_file("a", is_removed=True)
        state.lose_ledger()
        state.advance_clock(1)
        state.deliver("a")
        assert state.models["a"].list_intact_locations() == ["store"]


def test_replay_after_delete_gets_410():
    with simulate() as state:
        state.replay_after_delete(outage=(), delay=12, worker=1)
        assert state.models["a"].has_tombstone


def test_write_that_lands_after_delete_is_removed():
    with simulate() as state:
        state.delay_write("a")
        state.delete_matching("a", worker=1)
        assert state.models["a"].is_deleted
        assert state.scheduler.has_delayed_writes()
        state.land_delayed_writes()


def test_journal_entry_imported_after_clock_is_set_back_is_retried():
    with simulate() as state:
        state.begin_fault("ledger")
        state.deliver("a", pause_at=2)
        state.advance_clock(4)  # The stalled attempt holds its content, and writes a journal entry beside it.
        state.kill_worker(0)
        state.jump_clock(-7200)
        state.kill_worker(1)  # Its successor replays the journal at once.


def test_other_deployment_on_same_store_takes_and_loses_no_file():
    with simulate() as state:
        state.deliver("a")
        state.run_other_deployment(should_delete=False)
        state.rebuild()
        state.delete_matching("a")
        state.deliver("c")
        state.run_other_deployment(should_delete=True)


def test_held_copy_of_delivery_with_stored_and_failed_rows_is_removed():
    with simulate(kind="base64", ledger_type="custom", has_before_save=True) as state:
        state.reuse_request_id(operation="open_link", outage=("store", "fallback"))
        state.stop_worker_during_delivery("a", 11, ("hook",))
        state.stop_worker(1)
        for pause_at, outage in [(6, ("ledger",)), (6, ("ledger",)), (3, ("store",)), (2, ("store", "ledger"))]:
            state.stop_worker_during_delivery("a", pause_at, outage)
            state.stop_worker(1)


@pytest.mark.parametrize(
    ("is_ledger_down_at_refusal", "killed_worker"), [(False, None), (True, None), (True, 0), (True, 1)]
)
def test_refusal_of_file_saved_during_ledger_outage_keeps_no_name(is_ledger_down_at_refusal, killed_worker):
    with simulate(kind="base64") as state:
        artifact = state.models["a"].artifact
        worker = state.deployment.workers[0]
        state.deployment.should_refuse = True
        state.begin_fault("ledger")
        delivery = worker.process.start_task(send_delivery(worker, artifact), Gate(call_index=0, resource="hook"))
        state.scheduler.run(OPERATION_TIMEOUT, until=state.scheduler.list_paused_calls)
        if not is_ledger_down_at_refusal:
            state.end_faults()
            state.advance_clock(0.6)  # Longer than `ledger_probe_interval`.
        state.resume_call()
        state.scheduler.run(OPERATION_TIMEOUT, until=delivery.done)
        assert delivery.result().status_code == 422

        state.end_faults()
        if killed_worker is not None:  # Its successor replays the journal before worker 0 replays its backlog.
            state.kill_worker(killed_worker)
        state.advance_clock(BACKGROUND_PERIOD)
        records = state.deployment.list_records()
        assert [(record.filename, record.error_code) for record in records] == [("", "refused")]
        assert not state.deployment.list_files(artifact)


def test_simulation_removed_file_violates_invariant():
    with pytest.raises(AssertionError, match="an acknowledged file has no intact copy"), simulate() as state:
        state.deliver("a")
        [file] = state.models["a"].list_copies()
        file.path.unlink()
        state.advance_clock(1)


def test_simulation_held_url_export_calls_every_resource():
    """A resource whose calls bypass the scheduler would get no faults."""
    with simulate(kind="url") as state:
        state.deliver("a", outage=("store",))
        assert state.scheduler.called_resources >= set(RESOURCES)


def test_simulation_same_steps_give_same_times():
    def list_times():
        with simulate() as state:
            state.deliver("a", outage=("store",))
            state.advance_clock(12)
            return [(record.received_at, record.updated_at) for record in state.deployment.list_records()]

    assert list_times() == list_times() != []


def test_scheduler_killed_process_has_no_clean_up_effect():
    effects = []

    async def write_twice(process):
        try:
            await process.submit_call("store", lambda: effects.append("first"))
            await process.submit_call("store", lambda: effects.append("second"))
        finally:
            await asyncio.shield(process.submit_call("store", lambda: effects.append("clean-up")))

    with closing(Scheduler()) as scheduler:
        process = scheduler.start_process()
        process.start_task(write_twice(process), Gate(call_index=1))
        scheduler.run(timeout=60)
        scheduler.kill_process(process)
        scheduler.run(timeout=60)
    assert effects == ["first"]


def test_redelivery_of_deleted_artifact_with_slow_ledger_leaves_no_journal_entry():
    with simulate(has_before_save=False, kind="base64", ledger_type="sqlite") as state:
        state.replay_after_delete(delay=0, outage=("hook",), worker=0)
        state.begin_fault(mode="slow", resource="ledger")
        state.delay_write(name="a", worker=0)


def test_row_imported_while_delete_waits_for_lease_is_deleted():
    with simulate(has_before_save=True, kind="text", ledger_type="sqlite") as state:
        state.deliver(name="c", outage=("store",), pause_at=3, worker=0)
        state.reuse_request_id(operation="delete_record", outage=("ledger",))
        state.pause_background_call(call_index=5, resource="hook", worker=1)
        state.deliver_concurrently(name="a", other_name="b", other_worker=0)


def test_duplicate_during_takeover_in_custom_ledger_keeps_file_and_link():
    with simulate(has_before_save=False, kind="url", ledger_type="custom") as state:
        state.race_operations(ending="resume", other_operation="deliver", outage=("store",), pause_point=("retry", 3))


def test_rebuild_of_store_that_only_other_deployment_used_imports_nothing():
    with simulate() as state:
        state.lose_ledger()
        state.run_other_deployment(should_delete=False)
        state.rebuild()
        assert state.deployment.list_records() == []


def test_retry_missed_by_custom_ledger_does_not_undo_delete():
    with simulate(kind="url", ledger_type="custom") as state:
        state.begin_fault("ledger", mode="lost_response")
        state.begin_fault("hook", mode="lost_response")
        state.deliver("a")
        state.end_faults()
        state.delete_matching("a", worker=1)


def test_import_of_early_copy_does_not_end_running_attempt():
    with simulate(has_before_save=True) as state:
        state.deliver("a", pause_at=1)
        state.advance_clock(4)
        assert state.models["a"].list_intact_locations() == ["fallback"]
        state.rebuild(worker=1)
        assert [(record.status, record.held) for record in state.deployment.list_records()] == [("working", False)]


def test_other_deployment_starting_during_rebuild_keeps_its_file():
    for pause_at in range(20, 36):
        with simulate() as state:
            state.rebuild(pause_at=pause_at)
            state.run_other_deployment(should_delete=False)


def test_delete_during_unrecorded_attempt_leaves_no_row_without_file():
    with simulate(ledger_type="custom") as state:
        state.begin_fault("hook", mode="slow")
        state.deliver("a", outage=("store",), worker=1)
        state.open_link("a", pause_at=0)
        state.begin_fault("hook", mode="slow")
        state.replay_after_delete(outage=("ledger",), delay=12, worker=0)


def test_delete_of_one_record_removes_other_row_of_artifact():
    with simulate(kind="base64", has_before_save=True) as state:
        state.roll_back_delivery(("hook",), pause_at=None, outage=(), delay=12, is_online=False, operation="rebuild")
        assert len(state.deployment.list_records()) == 3
        state.delete_record("a")
        assert len(state.deployment.list_records()) == 1


def test_kill_during_backlog_replay_restores_no_deleted_row():
    for pause_at in (6, 8):
        with simulate(kind="url", ledger_type="custom") as state:
            state.redeliver_damaged_file(("ledger",), is_removed=True, repair_outage=("store",), pause_at=None)
            state.reuse_request_id(outage=("store", "ledger"), operation="delete_record")
            state.stop_worker_during_delivery("a", pause_at=pause_at, outage=("store",))


def test_journal_entry_blocked_by_lease_does_not_undo_delete():
    with simulate(kind="url", ledger_type="custom", has_before_save=True) as state:
        state.deliver("c", outage=("store", "fallback"), pause_at=6, worker=1)
        state.replay_after_delete(outage=("hook",), delay=0, worker=1)
        state.stop_worker(1)
        state.replay_after_delete(outage=("store", "ledger"), delay=12, worker=0)


def test_delete_during_stalled_hold_gets_no_acknowledgement():
    with simulate(kind="base64", ledger_type="custom") as state:
        state.deliver_concurrently("a", "a", 0)
        state.stop_worker_during_delivery("a", pause_at=10, outage=("store",))
        state.redeliver_damaged_file(("store", "fallback"), False, repair_outage=("store", "ledger"), pause_at=18)
        state.replay_after_delete(outage=(), delay=12, worker=1)


def test_close_during_rebuild_raises_documented_error():
    for pause_at in range(23, 26):
        with simulate(kind="url") as state:
            state.race_operations(
                pause_point=("verify", 0), outage=("hook",), other_operation="delete_matching", ending="lost_response"
            )
            state.redeliver_damaged_file(("store",), is_removed=True, repair_outage=("ledger",), pause_at=20)
            state.rebuild(pause_at=pause_at, worker=1)
            state.stop_worker(1)


@pytest.mark.parametrize("ledger_type", ["sqlite", "custom"])
def test_kill_while_unrecorded_download_is_being_held_stores_it_later(ledger_type):
    with simulate(kind="text", ledger_type=ledger_type) as state:
        worker = state.deployment.workers[0]
        state.begin_fault("store")
        state.deliver("a")  # Opens the store's circuit, so that the next save fails at once.
        state.begin_fault("ledger")
        artifact = state.models["c"].artifact
        assert artifact.kind == "url"
        worker.process.start_task(send_delivery(worker, artifact), Gate(call_index=0, resource="download"))
        state.scheduler.run(OPERATION_TIMEOUT, until=state.scheduler.list_paused_calls)
        state.kill_worker(0)
        state.end_faults()
        state.advance_clock(BACKGROUND_PERIOD)
        state.advance_clock(BACKGROUND_PERIOD)
        assert state.models["c"].list_intact_locations() == ["store"]

"""The rules that Hypothesis combines. Each is a plain method, so a printed failure runs as a test."""

import sys
import tempfile
from contextlib import ExitStack, chdir, suppress
from pathlib import Path

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from novo_adapters import AdapterError
from novo_receiver import ReceiverError
from tests.simulation.deployment import AGENT_ID, RECEIVER_COUNT, Artifact, Deployment, send_delivery
from tests.simulation.model import ArtifactModel, RollbackModel
from tests.simulation.patches import install_patches, rebuild_ledger
from tests.simulation.scheduler import FAULT_MODES, RESOURCES, Gate, Scheduler

STEP_COUNT = 20
FAULT_STEP_COUNT = 4
KINDS = ("text", "base64", "url")
# "b" reuses the request id of "a".
REQUEST_IDS = {"a": "req_1", "b": "req_1", "c": "req_2"}
# The other deployment's artifact has the request id and the thread of "a".
OTHER_ARTIFACT = Artifact("x", "text", "req_1", "thread_a")
# In virtual seconds.
CLOCK_JUMPS = (15, 7200, -15, -7200)
WRITE_TIMEOUT = 90
LATE_WRITE_REMOVAL_TIMEOUT = 12
OPERATION_TIMEOUT = 25
INTERLEAVING_TIMEOUT = 0.5
BACKGROUND_PERIOD = 35
LONG_OUTAGE_DURATION = 60
STOP_GRACE_PERIOD = 10
CONVERGENCE_TIMEOUT = 600
# What `receiver.deliveries` may raise under a fault. Any other exception fails the simulation.
EXPECTED_ERRORS = (ReceiverError, AdapterError, FileNotFoundError)

# Faults need several operations on one artifact, so "a" is chosen most often.
names = st.sampled_from("aaaabc")
workers = st.sampled_from(range(RECEIVER_COUNT))
pause_indexes = st.sampled_from([None] * 70 + [*range(10), *range(40)])
outages = st.sampled_from([(), (), ("store",), ("ledger",), ("hook",), ("store", "ledger"), ("store", "fallback")])
# Each operation, with about as many calls as it makes.
CALL_COUNTS = {"deliver": 12, "delete_matching": 70, "delete_record": 33, "verify": 4, "retry": 19, "rebuild": 38}
operations = st.sampled_from([*CALL_COUNTS, "open_link"])
pause_points = st.one_of(
    st.tuples(st.just(name), st.sampled_from(range(call_count))) for name, call_count in CALL_COUNTS.items()
)


class ReceiverMachine(RuleBasedStateMachine):
    """`pause_at` is the index of the operation's call at which it waits for `resume_call` or `kill_worker`."""

    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.scheduler = Scheduler()
        self.models = {}
        self.tasks = {}
        """The worker, model and `Operation` of each operation in progress."""
        self.last_records = {}
        """By name: the record last seen, which is stale once its row has gone."""
        self.needs_rebuild = False
        self.fault_steps_left = 0
        self.rollback = RollbackModel(self.scheduler)
        self.backups = {}
        """By name: the `ArtifactBackup` of the latest backup."""
        self.is_backup_of_lost_ledger = False
        self.is_other_file_required = False

    @initialize(
        kind=st.sampled_from(KINDS),
        ledger_type=st.sampled_from(["sqlite", "sqlite", "custom"]),
        has_before_save=st.booleans(),
    )
    def start(self, kind="text", ledger_type="sqlite", has_before_save=False):
        """Artifact "a" has `kind`, and the others have the remaining kinds."""
        directory = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="novo-simulation-")))
        self.stack.enter_context(chdir(directory))  # The last resort of a custom ledger is in the working directory.
        install_patches(self.stack)
        self.stack.callback(self.scheduler.close)
        kinds = [kind, *(other for other in KINDS if other != kind)]
        artifacts = {
            name: Artifact(name, kinds[index], REQUEST_IDS[name], f"thread_{name}")
            for index, name in enumerate(REQUEST_IDS)
        }
        self.deployment = Deployment(
            self.scheduler, directory, artifacts, ledger_type=ledger_type, has_before_save=has_before_save
        )
        for name, artifact in artifacts.items():
            self.models[name] = ArtifactModel(artifact, self.scheduler, self.deployment)
        self._finish_step()

    def teardown(self):
        with self.stack:
            if self.models and sys.exception() is None:
                self._check_final_state()

    # Operations

    @rule(name=names, worker=workers, pause_at=pause_indexes, outage=outages)
    def deliver(self, name, worker=0, pause_at=None, outage=()):
        """The resources in `outage` fail for the length of this step."""
        self.scheduler.fault_modes |= dict.fromkeys(outage, "error")
        self._wait_for(self._start_delivery(name, worker, pause_at))
        for resource in outage:
            self.scheduler.fault_modes.pop(resource, None)

    @rule(name=names, other_name=names, other_worker=workers)
    def deliver_concurrently(self, name, other_name, other_worker=1):
        self._wait_for(self._start_delivery(name, 0, None), self._start_delivery(other_name, other_worker, None))

    @rule(name=names, worker=workers, pause_at=pause_indexes)
    def open_link(self, name, worker=0, pause_at=None):
        model = self.models[name]
        if model.url is None:
            return

        async def open_link(worker, operation):
            model.check_link_response(operation, await worker.client.get(model.url))

        self._wait_for(self._start_operation("open_link", model, open_link, worker, pause_at))

    @rule(name=names, worker=workers, pause_at=pause_indexes)
    def delete_matching(self, name, worker=0, pause_at=None):
        model = self.models[name]

        async def delete(worker, operation):
            deleted_count = await worker.receiver.deliveries.delete_matching(thread_id=f"thread_{name}")
            model.record_successful_delete(operation, deleted_count)

        self._wait_for(self._start_operation("delete", model, delete, worker, pause_at))

    @rule(name=names, worker=workers, pause_at=pause_indexes)
    def delete_record(self, name, worker=0, pause_at=None):
        model = self.models[name]
        record = self.last_records.get(name)
        if record is None:
            return

        async def delete(worker, operation):
            deleted_count = await worker.receiver.deliveries.delete([record])
            # `delete` cannot notice files that the ledger lacks.
            if not self.needs_rebuild and model.was_ledger_available(operation.started_at):
                model.record_successful_delete(operation, deleted_count)

        self._wait_for(self._start_operation("delete", model, delete, worker, pause_at))

    @rule(name=names, worker=workers, pause_at=pause_indexes)
    def verify(self, name, worker=0, pause_at=None):
        model = self.models[name]
        record = self.last_records.get(name)
        if record is None:
            return

        async def verify(worker, operation):
            model.record_verification(operation, record, await worker.receiver.deliveries.verify(record))

        self._wait_for(self._start_operation("verify", model, verify, worker, pause_at))

    @rule(name=names, worker=workers, pause_at=pause_indexes)
    def retry(self, name, worker=0, pause_at=None):
        record = self.last_records.get(name)
        if record is None:
            return

        async def retry(worker, operation):
            await worker.receiver.deliveries.retry(record)

        self._wait_for(self._start_operation("retry", self.models[name], retry, worker, pause_at))

    @rule(worker=workers, pause_at=pause_indexes)
    def rebuild(self, worker=0, pause_at=None):
        async def rebuild(worker, operation):
            was_store_used = any("store" in model.list_intact_locations() for model in self.models.values())
            result = await rebuild_ledger(worker.receiver)
            problems = result.problems
            if not was_store_used:  # Only the other deployment may have written to it, and then this refusal is right.
                problems = [problem for problem in problems if "belongs to another deployment" not in problem]
            if not problems and not operation.overlaps_restore:
                self.needs_rebuild = False
                self.rollback.may_be_undetected = False

        self._wait_for(self._start_operation("rebuild", self.models["a"], rebuild, worker, pause_at))

    # Sequences that single rules would rarely form

    @rule(
        outage=outages,
        pause_point=pause_points,
        other_operation=operations,
        ending=st.sampled_from(["resume", "resume", "kill", "error", "lost_response"]),
    )
    def race_operations(self, outage, pause_point, other_operation, ending):
        """Deliver "a". Then pause one operation on it, run another on the other worker, and end the first."""
        operation, pause_at = pause_point
        self.deliver("a", outage=outage)
        self._run_operation(operation, worker=0, pause_at=pause_at)
        self._run_operation(other_operation, worker=1)
        if ending == "kill":
            self.kill_worker(0)
        elif self.scheduler.list_paused_calls():
            self.resume_call(is_newest=True, fault_mode=None if ending == "resume" else ending)

    @rule(outage=outages, is_removed=st.booleans(), repair_outage=outages, pause_at=pause_indexes)
    def redeliver_damaged_file(self, outage, is_removed, repair_outage, pause_at):
        """Deliver, damage and verify "a". Then start a repair, and send a duplicate to the other worker."""
        self.deliver("a", outage=outage)
        self.damage_file("a", is_removed)
        self.verify("a")
        self.deliver("a", pause_at=pause_at, outage=repair_outage)
        self.deliver("a", worker=1)

    @rule(resource=st.sampled_from(RESOURCES), interval=st.sampled_from([4, 11]))
    def redeliver_during_outage(self, resource, interval):
        """Deliver "a" every `interval` seconds, to each worker in turn, while `resource` fails."""
        for delivery_index in range(LONG_OUTAGE_DURATION // interval):
            self.begin_fault(resource)
            self.deliver("a", worker=delivery_index % RECEIVER_COUNT)
            self.advance_clock(interval)
        self.end_faults()

    @rule(outage=outages, operation=operations)
    def reuse_request_id(self, outage, operation):
        """Delete "a", give its request id to "b", and run an operation with the old record of "a"."""
        self.deliver("a")
        self.delete_matching("a")
        self.deliver("b", outage=outage)
        self._run_operation(operation, worker=1)
        self.delete_matching("b")

    @precondition(lambda self: self.deployment.has_tombstones)
    @rule(
        before=st.none() | outages,
        pause_at=pause_indexes,
        outage=outages,
        delay=st.sampled_from([0, 12, BACKGROUND_PERIOD]),
        is_online=st.booleans(),
        operation=st.sampled_from(["delete_matching"] * 4 + [*CALL_COUNTS]),
    )
    def roll_back_delivery(self, before, pause_at, outage, delay, is_online, operation):
        """Back up the ledger, deliver "a", restore, and run an operation. `before` is an earlier delivery's outage."""
        self.deliver("c")
        self.rebuild()  # Its marker spares a delete the comparison of the store with the ledger.
        self.advance_clock(12)  # So that its checkpoint precedes the backup.
        if before is not None:
            self.deliver("a", outage=before, pause_at=pause_at)
        self.back_up_ledger()
        self._resume_all_calls()
        self.deliver("a", outage=outage)
        self.advance_clock(delay)
        self.restore_ledger(is_online)
        self._run_operation(operation, worker=1)

    @rule(outage=outages, delay=st.sampled_from([0, 12]), worker=workers)
    def replay_after_delete(self, outage, delay, worker):
        self.deliver("a", outage=outage)
        self.delete_matching("a")
        self.advance_clock(delay)
        self.deliver("a", worker=worker)

    @precondition(lambda self: self.deployment.has_tombstones)
    @rule(operation=st.sampled_from(["delete_matching", "delete_record", "verify"]), worker=workers)
    def land_write_after_operation(self, operation, worker):
        self.delay_write("a")
        self._run_operation(operation, worker=worker)
        self.land_delayed_writes()

    # Backups

    @precondition(lambda self: self.deployment.has_tombstones and not self.needs_rebuild)
    @rule()
    def back_up_ledger(self):
        if self.needs_rebuild or self.rollback.may_be_undetected:
            self._end_faults_and_rebuild()
        self.deployment.back_up_ledger()
        self.is_backup_of_lost_ledger = False
        self.rollback.record_backup(self.deployment.list_records())
        self.backups = {name: model.create_backup() for name, model in self.models.items()}

    @precondition(lambda self: self.backups)
    @rule(is_online=st.booleans())
    def restore_ledger(self, is_online):
        """Restore it under the running workers, or else stop them cleanly first."""
        if is_online:
            self.deployment.restore_ledger_online()
        else:
            self._stop_all_workers()
            self.deployment.restore_ledger_offline()
        records = self.deployment.list_records()
        has_unlisted_files = False
        for name, model in self.models.items():
            own_records = [record for record in records if record.run_id == model.artifact.run_id]
            model.record_restore(self.backups[name], own_records)
            has_unlisted_files |= bool(model.list_copies()) and not any(each.storage_key for each in own_records)
        self.needs_rebuild |= self.is_backup_of_lost_ledger  # To the stores, that is a second ledger.
        self.rollback.record_restore(records, has_unlisted_files=has_unlisted_files)
        for _, _, operation in self.tasks.values():
            operation.may_miss_rollback |= self.rollback.may_be_undetected
        self._finish_step()

    # The other deployment

    @rule(should_delete=st.booleans())
    def run_other_deployment(self, should_delete):
        """It delivers a file to the same store, rebuilds its ledger, and may then delete all that it can."""
        if self.deployment.other_worker is None:
            self.deployment.start_other_deployment()
        worker = self.deployment.other_worker
        response = self._run_on_worker(worker, send_delivery(worker, OTHER_ARTIFACT))
        assert response.status_code in (200, 410), f"the other deployment got {response.text}"
        self.is_other_file_required = response.status_code == 200
        self._run_on_worker(worker, rebuild_ledger(worker.receiver))
        self._finish_step()
        if should_delete:
            self._run_on_worker(worker, worker.receiver.deliveries.delete_matching(agent_id=AGENT_ID))
            self.is_other_file_required = False
            assert not self.deployment.list_files(OTHER_ARTIFACT), "the other deployment's delete left a file"
            self._finish_step()

    # Faults

    @rule(seconds=st.sampled_from(CLOCK_JUMPS))
    def jump_clock(self, seconds):
        """Set the wall clock of every worker and of the database."""
        self.scheduler.clock.offset += seconds
        self._finish_step()

    # Only a tombstone can tell a late write from a file whose row is lost.
    @precondition(lambda self: self.deployment.has_tombstones)
    @rule(name=names, worker=workers)
    def delay_write(self, name, worker=0):
        """Deliver an artifact. Its first write times out, and takes effect in `land_delayed_writes`."""
        process = self.deployment.workers[worker].process
        process.should_delay_write = True
        task = self._start_delivery(name, worker, None)
        self.scheduler.run(WRITE_TIMEOUT, until=task.done)
        process.should_delay_write = False
        self._finish_step()

    @precondition(lambda self: self.scheduler.has_delayed_writes())
    @rule()
    def land_delayed_writes(self):
        """The invariants must hold again after `LATE_WRITE_REMOVAL_TIMEOUT` seconds without a fault."""
        self.end_faults()
        self._resume_all_calls()
        for model in self.models.values():
            model.record_late_write()
        self.scheduler.land_delayed_writes()
        self.advance_clock(LATE_WRITE_REMOVAL_TIMEOUT)

    @rule(resource=st.sampled_from(RESOURCES), mode=st.sampled_from(FAULT_MODES))
    def begin_fault(self, resource, mode="error"):
        """The fault ends after `FAULT_STEP_COUNT` more steps."""
        self.scheduler.fault_modes[resource] = mode
        self.fault_steps_left = FAULT_STEP_COUNT + 1
        self._finish_step()

    def end_faults(self):
        self.scheduler.fault_modes.clear()
        self._finish_step()

    @rule(name=names, is_removed=st.booleans())
    def damage_file(self, name, is_removed=False):
        """Corrupt or remove the stored copy, or the held copy if there is no stored one."""
        model = self.models[name]
        copies = model.list_copies()
        if not copies:
            return
        file = max(copies, key=lambda file: file.location == "store")
        model.record_tampering()
        if is_removed:
            file.path.unlink()
        else:
            file.path.write_bytes(file.data[:-1] + b"!")
        self._finish_step()

    @rule(worker=workers, resource=st.sampled_from(RESOURCES), call_index=st.sampled_from(range(6)))
    def pause_background_call(self, worker, resource, call_index=0):
        process = self.deployment.workers[worker].process
        gate = Gate(call_index, resource)
        process.background_gate = gate
        self.scheduler.run(BACKGROUND_PERIOD, until=lambda: gate.call_count > call_index)
        process.background_gate = None
        self._finish_step()

    @precondition(lambda self: self.scheduler.list_paused_calls())
    @rule(is_newest=st.booleans(), fault_mode=st.sampled_from([None, None, "error", "lost_response"]))
    def resume_call(self, is_newest=False, fault_mode=None):
        calls = self.scheduler.list_paused_calls()
        self.scheduler.complete_call(calls[-1] if is_newest else calls[0], fault_mode)
        self._finish_step()

    @rule(worker=workers)
    def kill_worker(self, worker):
        self.deployment.restart_worker(worker)
        self.rollback.record_kill()
        self._finish_step()

    @rule(worker=workers)
    def stop_worker(self, worker):
        """As `docker stop` does: ask it to stop, and kill it after a grace period."""
        self._close_workers([self.deployment.workers[worker]])
        self.kill_worker(worker)

    @rule(name=names, pause_at=st.sampled_from(range(CALL_COUNTS["deliver"])), outage=outages)
    def stop_worker_during_delivery(self, name, pause_at, outage):
        self.scheduler.fault_modes |= dict.fromkeys(outage, "error")
        self._wait_for(self._start_delivery(name, 0, pause_at))
        self.stop_worker(0)
        self.end_faults()

    @precondition(lambda self: not self.needs_rebuild)
    @rule()
    def lose_ledger(self):
        self.deployment.lose_ledger()
        self.is_backup_of_lost_ledger = True
        self.rollback.record_kill()
        self.needs_rebuild = True
        for model in self.models.values():
            model.record_ledger_loss()
        self._finish_step()

    @rule(seconds=st.sampled_from([1, 4, 12, BACKGROUND_PERIOD]))
    def advance_clock(self, seconds):
        self.scheduler.run(seconds)
        self._finish_step()

    # Running and checking

    def _run_operation(self, operation, **arguments):
        if operation != "rebuild":
            arguments["name"] = "a"
        getattr(self, operation)(**arguments)

    def _run_on_worker(self, worker, coroutine):
        task = worker.process.start_task(coroutine)
        self.scheduler.run(OPERATION_TIMEOUT, until=task.done)
        return task.result()

    def _close_workers(self, workers):
        closings = [worker.process.start_task(worker.receiver.aclose()) for worker in workers]
        self.scheduler.run(STOP_GRACE_PERIOD, until=lambda: all(closing.done() for closing in closings))
        for task, (worker, model, operation) in self.tasks.items():
            if worker in workers and not task.done():
                model.record_interruption(operation)

    def _stop_all_workers(self):
        self.end_faults()
        self._resume_all_calls()
        self._close_workers(self.deployment.workers)
        self._finish_step()
        self.rollback.record_clean_stop()

    def _resume_all_calls(self):
        while self.scheduler.list_paused_calls():
            self.resume_call()

    def _end_faults_and_rebuild(self):
        self.end_faults()
        self._resume_all_calls()
        self.advance_clock(LATE_WRITE_REMOVAL_TIMEOUT)
        self.rebuild()
        assert not self.needs_rebuild, "a rebuild failed with no fault"

    def _start_delivery(self, name, worker_index, pause_at):
        model = self.models[name]
        others = [other for other in self.models.values() if other is not model]
        for other in others:
            other.has_rival |= other.artifact.request_id == model.artifact.request_id

        async def deliver(worker, operation):
            response = await send_delivery(worker, model.artifact)
            model.record_response(operation, response)

        return self._start_operation("deliver", model, deliver, worker_index, pause_at)

    def _start_operation(self, operation_name, model, function, worker_index, pause_at):
        worker = self.deployment.workers[worker_index]
        operation = model.begin_operation(operation_name)
        operation.may_miss_rollback = self.rollback.may_be_undetected

        async def run_operation():
            with suppress(*EXPECTED_ERRORS):
                await function(worker, operation)

        task = worker.process.start_task(run_operation(), Gate(pause_at))
        self.tasks[task] = (worker, model, operation)
        return task

    def _wait_for(self, *tasks):
        """While a call is paused, wait only briefly, so that the next step runs before that call times out."""
        scheduler = self.scheduler

        def is_done():
            return all(task.done() for task in tasks)

        scheduler.run(OPERATION_TIMEOUT, until=lambda: is_done() or scheduler.list_paused_calls())
        scheduler.run(INTERLEAVING_TIMEOUT, until=is_done)
        self._finish_step()

    def _finish_step(self):
        self.fault_steps_left -= 1
        if self.fault_steps_left == 0:
            self.scheduler.fault_modes.clear()
        self.scheduler.run()
        for task, (worker, model, operation) in list(self.tasks.items()):
            if task.done() or not worker.process.is_alive:
                del self.tasks[task]
                model.end_operation(operation)
            if task.done():
                task.result()
        all_records = self.deployment.list_records()
        self.rollback.record_step(all_records)
        self._check_deployments_are_separate(all_records)
        for name, records in self._group_records(all_records).items():
            self.models[name].check_invariants(records)
            if records:
                self.last_records[name] = records[0]

    def _check_deployments_are_separate(self, records):
        other_worker = self.deployment.other_worker
        if other_worker is None:
            return
        other_run_ids = {record.run_id for record in self.deployment.list_records(other_worker)}
        assert other_run_ids <= {OTHER_ARTIFACT.run_id}, "the other deployment imported a file of this one"
        run_ids = {record.run_id for record in records}
        assert OTHER_ARTIFACT.run_id not in run_ids, "this deployment imported a file of the other"
        if self.is_other_file_required:
            contents = [file.data for file in self.deployment.list_files(OTHER_ARTIFACT)]
            assert OTHER_ARTIFACT.content in contents, "the other deployment lost a file"

    def _group_records(self, records):
        return {
            name: [record for record in records if record.run_id == model.artifact.run_id]
            for name, model in self.models.items()
        }

    def _check_final_state(self):
        """End the faults, and check that the deployment converges, serves every link and can delete everything."""
        self.end_faults()
        self._resume_all_calls()
        if self.scheduler.has_delayed_writes():
            self.land_delayed_writes()
        self.scheduler.run(CONVERGENCE_TIMEOUT, until=lambda: all(task.done() for task in self.tasks))
        self.advance_clock(BACKGROUND_PERIOD)
        assert not self.tasks, "an operation never ended"
        if self.needs_rebuild or self.rollback.may_be_undetected:
            self.rebuild()
            assert not self.needs_rebuild, "a rebuild failed with no fault"
        self._wait_for_convergence()

        for name, model in self.models.items():
            if model.is_required:
                self._check_link_opens(model)
            if model.was_sent:
                self.delete_matching(name)
                assert model.is_deleted or model.is_tampered or not model.list_copies(), "a delete failed with no fault"

    def _wait_for_convergence(self):
        deadline = self.scheduler.clock.now + CONVERGENCE_TIMEOUT
        while True:
            try:
                for name, records in self._group_records(self.deployment.list_records()).items():
                    self.models[name].check_convergence(records)
                return
            except AssertionError:
                if self.scheduler.clock.now > deadline:
                    raise
            self.advance_clock(BACKGROUND_PERIOD)

    def _check_link_opens(self, model):
        for worker in self.deployment.workers:
            response = self._run_on_worker(worker, worker.client.get(model.url))
            assert response.content == model.artifact.content, f"a link fails with no fault: {response.status_code}"


def run_simulation(random_seed, example_count, *, should_shrink):
    """Raise the first violation, with the steps that led to it as a note."""
    simulation_settings = settings(
        max_examples=example_count,
        stateful_step_count=STEP_COUNT,
        phases=[Phase.generate, Phase.shrink] if should_shrink else [Phase.generate],
        derandomize=False,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(random_seed)(lambda: ReceiverMachine()), settings=simulation_settings)

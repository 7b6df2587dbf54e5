"""The agenda as one Ray Tune experiment. Tune places the jobs and keeps workers warm; its own files are not kept."""

import io
import logging
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher
from ray.tune.utils.util import unflatten_dict

from ccl.errors import StoppedError
from ccl.lifetime import deferred_stop
from ccl_tune.agenda import Agenda
from ccl_tune.cluster import Resources, environment
from ccl_tune.ledger import Training
from ccl_tune.worker import Worker

REDUCTION = 3  # about one training in so many passes each rung
SWITCHES = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # only a training's epochs carry ASHA's metric
    "TUNE_FORCE_TRIAL_CLEANUP_S": "2",  # an interrupted search does not wait for the epoch to end
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",  # the ledger is what resumes
}


def run(agenda: Agenda, resources: Resources, variables: Mapping[str, str]) -> None:
    """Do all of the agenda's work. Workers set the environment `variables` first."""
    scratch = os.environ.get("RAY_TMPDIR")
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    with (
        environment(SWITCHES | {"TUNE_MAX_PENDING_TRIALS_PG": str(resources.slots + 1)}),
        tempfile.TemporaryDirectory(prefix="ccl-tune-", dir=scratch, ignore_cleanup_errors=True) as storage,
        deferred_stop() as stop,
        redirect_stdout(io.StringIO()),
    ):
        tune.Tuner(
            Worker,
            tune_config=tune.TuneConfig(
                search_alg=_Jobs(agenda, resources, dict(variables)),
                scheduler=_EarlyStopping(agenda),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=storage,
                callbacks=[_Outcomes(agenda)],
                stop=_OnSignal(stop.is_set),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
        if stop.is_set() and agenda.ledger.test.status != "done":
            raise StoppedError("stopped; run the same command again to resume the search")


class _Jobs(Searcher):
    def __init__(self, agenda: Agenda, resources: Resources, variables: dict[str, str]) -> None:
        super().__init__()
        self.agenda, self.resources, self.variables = agenda, resources, variables

    def suggest(self, trial_id: str) -> Any:
        """One job more than fits is handed out, so that a worker that ends one finds the next, and is kept."""
        running, resources = self.agenda.running.values(), self.resources
        taken = sum(resources.ranks if isinstance(record, Training) else 1 for record in running)
        if taken <= resources.slots and (job := self.agenda.next_job()):
            return {"job": job, "resources": resources, "variables": self.variables}
        return None if running else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        """`_Outcomes` tells the agenda."""


class _EarlyStopping(ASHAScheduler):
    """ASHA on the trainings' epochs. It knows a training by its name, and so remembers those of earlier runs."""

    def __init__(self, agenda: Agenda) -> None:
        plan = agenda.plan
        longest = max(plan.epochs)
        grace = min(plan.grace_epochs or max(1, min(plan.epochs) // 4), longest)
        super().__init__("epoch", "score", "max", longest, grace, REDUCTION, stop_last_trials=False)
        self.agenda = agenda
        for training in agenda.ledger.trainings:
            for epoch, score in training.curve.items():
                self._judge(training, epoch, score)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict) -> str:
        result = unflatten_dict(result)
        if "validation" not in result:
            return self.CONTINUE
        agenda, job, row = self.agenda, trial.config["job"], result["validation"]
        training, epoch = agenda.running[job.name], row["epoch"]
        assert isinstance(training, Training)
        agenda.note_epoch(training, epoch, row[agenda.plan.objective])
        poor = self._judge(training, epoch, training.curve[epoch]) == self.STOP
        # Tune's ASHA would stop the worse of just two, and a training that has nothing left to save.
        rivals = sum(max(other.curve, default=0) >= epoch for other in agenda.ledger.trainings)
        ending = epoch == job.config.train.epochs or row["step"] == job.config.train.max_steps
        if agenda.plan.early_stop and poor and rivals >= REDUCTION and not ending:
            agenda.close(job.name, status="stopped", results=row, **result["facts"])
            return self.STOP
        return self.CONTINUE

    def _judge(self, training: Training, epoch: int, score: float) -> str:
        named: Any = SimpleNamespace(trial_id=training.name)
        controller: Any = None  # ASHA makes no use of it
        super().on_trial_add(controller, named)
        return super().on_trial_result(controller, named, {"epoch": epoch, "score": score})


class _Outcomes(tune.Callback):
    def __init__(self, agenda: Agenda) -> None:
        self.agenda = agenda

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict, **_: Any
    ) -> None:
        if "outcome" in result:
            self.agenda.close(trial.config["job"].name, **result["outcome"], **result["facts"])

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        job = trial.config["job"]
        if job.name not in self.agenda.running:
            return
        cause = "its worker died: it may have run out of memory, or its node may be gone"
        if job.error_file.exists():
            cause = f"{job.error_file.read_text().splitlines()[0]} (see {job.error_file})"
        self.agenda.close(job.name, status="failed", cause=cause)


class _OnSignal(tune.Stopper):
    def __init__(self, asked: Callable[[], bool]) -> None:
        self.asked = asked

    def __call__(self, trial_id: str, result: dict) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.asked()

    def __getstate__(self) -> dict:
        """Tune pickles its stopper, and an event cannot be pickled."""
        return {"asked": bool}

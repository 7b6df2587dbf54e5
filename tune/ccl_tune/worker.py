"""The Tune trainable. One process takes job after job, so PyTorch, the model and the images stay loaded."""

import importlib
import os
import time
import traceback
from typing import Any

import ray
from ray import tune

from ccl.errors import CclError
from ccl.files import make_folder, write_text
from ccl_tune.cluster import Resources
from ccl_tune.jobs import Job
from ccl_tune.ledger import LEDGER
from ccl_tune.ranks import Rank, RankGroup, node_id, take_resources
from ccl_tune.subjects import subject_of


class Worker(tune.Trainable):
    """A step is one epoch of a training, or the whole of any other job."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        resources: Resources = config["resources"]
        if _has_group(config["job"], resources):
            return tune.PlacementGroupFactory([{}] + [resources.bundle] * resources.ranks)
        return tune.PlacementGroupFactory([resources.bundle])

    def setup(self, config: dict[str, Any]) -> None:
        self.job: Job = config["job"]
        self.resources: Resources = config["resources"]
        self.training: Rank | RankGroup | None = None
        self.facts: dict[str, Any] = {"nodes": [node_id()]}
        self.started = time.monotonic()
        take_resources(self.resources, config["variables"])

    def step(self) -> dict[str, Any]:
        try:
            report = self._advance()
        except CclError as error:
            self.cleanup()
            cause = getattr(error, "cause", error)  # Ray wraps a rank's error
            report = {"outcome": {"status": "failed", "cause": str(cause)}}
        except (
            Exception
        ) as error:  # raised again so that Tune replaces this process, whose GPU may be unusable
            summary = traceback.format_exception_only(getattr(error, "cause", None) or error)[0].splitlines()[
                0
            ]
            if isinstance(error, ray.exceptions.RayActorError):
                summary = "a rank died: it may have run out of memory, or its node may be gone"
            make_folder(self.job.error_file.parent)
            write_text(self.job.error_file, f"{summary}\n\n{traceback.format_exc()}")
            raise
        facts = self.facts | {"seconds": round(time.monotonic() - self.started, 2)}
        return report | {"facts": facts, "done": "outcome" in report}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        if self.training:
            self.training.close()
            self.training = None

    def _advance(self) -> dict[str, Any]:
        job = self.job
        if not (job.out / LEDGER).exists():
            raise CclError(f"{os.uname().nodename} cannot see {job.out}: put --out on a shared file system")
        job.error_file.unlink(missing_ok=True)
        if job.kind != "train":
            scoring = importlib.import_module(subject_of(job.config).scoring)
            results = scoring.score(job) if job.kind == "score" else scoring.test_winner(job)
            return {"outcome": {"status": "done", "results": results}}
        if self.training is None and _has_group(job, self.resources):
            self.training = group = RankGroup(job, self.resources, self.config["variables"])
            self.facts = {"nodes": group.nodes, "port": group.port}
        self.training = self.training or Rank(job)
        finished, results = self.training.advance()
        if not finished:
            return {"validation": results}
        self.cleanup()
        return {"outcome": {"status": "done", "results": results}}


def _has_group(job: Job, resources: Resources) -> bool:
    return job.kind == "train" and resources.ranks > 1

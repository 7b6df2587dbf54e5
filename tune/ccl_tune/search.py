"""`ccl tune`: train once for each training setting, and try the other settings on those models."""

import importlib.util
from pathlib import Path
from typing import Any, Literal

from ccl.config import Config
from ccl.console import say
from ccl.errors import UserError
from ccl.files import make_result_folder, refuse_inside
from ccl.flags import OBJECTIVES
from ccl.results import METRICS, publish
from ccl_tune import cluster
from ccl_tune.ledger import Ledger, open_ledger
from ccl_tune.plan import Plan, prepare_validation
from ccl_tune.space import read_space
from ccl_tune.subjects import AnyConfig


def tune(
    config: AnyConfig,
    data: Path,
    out: Path,
    *,
    space: Path | None = None,
    objective: str | None = None,
    adapt: Literal["ccl", "tent"] | None = "ccl",
    trainings: int = 8,
    trials_per_training: int = 12,
    early_stop: bool = True,
    grace_epochs: int | None = None,
    address: str | None = None,
    cpus: int | None = None,
    ranks: int = 1,
    cpus_per_rank: int | None = None,
    gpus_per_rank: float | None = None,
    **values: str | None,
) -> dict[str, Any]:
    """Run, or resume, the search in `out`. The arguments are the command's flags (docs/tuning.md).

    `values` are those of the paper's settings, such as `alpha="[0.1, 0.2]"`.
    """
    for package in ("ray", "optuna"):
        if importlib.util.find_spec(package) is None:
            raise UserError(f"`ccl tune` needs {package}: pip install 'ray[tune]' optuna")
    cluster.check_request(address, cpus, ranks, gpus_per_rank)
    searched = read_space(
        config, space, {name: text for name, text in values.items() if text is not None}, adapt
    )
    refuse_inside(out, data)
    if isinstance(config, Config):
        objective = objective or OBJECTIVES[0]
        config, images = prepare_validation(config, data, objective)
    else:
        from ccl_tune import albums

        config, images, objective = albums.prepare_validation(config, searched, data, objective)
        adapt = None
    plan = Plan(
        config=config,
        space=searched,
        data=data.absolute(),
        out=out.absolute(),
        images=images,
        objective=objective,
        adapt=adapt,
        trainings=trainings,
        trials_per_training=trials_per_training,
        early_stop=early_stop,
        grace_epochs=grace_epochs,
    )
    plan.check(ranks)
    plan.warn_if_one_batch()

    with open_ledger(make_result_folder(out), plan.identity()) as ledger:
        if ledger.test.status == "done":
            say("This search has finished already.")
        else:
            # A private Ray has a HOME of its own, and trials need the user's caches.
            variables = {} if address else {"HOME": str(Path.home())}
            with cluster.joined_ray(address) if address else cluster.private_ray(cpus):
                _search(plan, ledger, cluster.share_out(ranks, cpus_per_rank, gpus_per_rank), variables)

        from ccl_tune.summary import PLOTS, RECIPE, TABLE, summarise

        results = publish(summarise(plan, ledger), out)
    say(f"Trials: {out / TABLE}")
    if "test" in results:
        say(f"Plots: {out / PLOTS}\nRecipe: {out / RECIPE}\nModel: {out / 'model.safetensors'}")
    return results


def _search(plan: Plan, ledger: Ledger, resources: cluster.Resources, variables: dict[str, str]) -> None:
    from ccl_tune import tuner
    from ccl_tune.agenda import Agenda

    trainings, each = plan.size
    say(
        f"{trainings} training(s) with {each} trial(s) each, for the best {METRICS[plan.objective]} on validation; "
        f"room for {resources.slots} rank(s) of {resources.cpus} CPU(s) and {resources.gpus:g} GPU."
    )
    if ledger.trainings:
        trained = sum(training.status in ("done", "stopped") for training in ledger.trainings)
        say(f"Resuming after {trained} training(s) and {len(ledger.scored())} trial(s).")
    ledger.save(plan.out)
    tuner.run(Agenda(plan, ledger), resources, variables)

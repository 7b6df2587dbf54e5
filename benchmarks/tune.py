"""`ccl tune` against Ray Tune with one training per trial, on a grid of 16: `python -m benchmarks.tune`.

Each side is a whole command, timed from start to exit, on the same private Ray with one CPU (or GPU) a trial.
The baseline calls the same training and the same evaluator, and also tests its winner. It is timed with Tune's
default of a new process for each trial, and with `reuse_actors`. Its rows also give the largest gap between
its scores and ours.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ccl.flags import PAPER_SETTINGS
from ccl.recipes import load_recipe
from ccl_tune import cluster

GRID = {"alpha": [0.001, 0.1], "beta": [0.1, 0.2], "delta": [0.012, 0.1], "temperature": [15, 30]}
BASELINES = {"warm": "Ray Tune, reuse_actors", "default": "Ray Tune, defaults"}
SCORES = ("max_box_acc_v2", "pxap")  # the objective, and a metric fine enough to tell any two trials apart


def train_and_score(settings: dict, data: Path, out: Path, epochs: int) -> dict:
    from ccl.data.index import load_index
    from ccl.evaluation.evaluator import evaluate_split
    from ccl.models.lookup import load_model
    from ccl.training.job import train
    from ccl.world import join_world

    run = out / "-".join(map(str, settings.values()))
    train(load_recipe("demo", settings | {"train.epochs": epochs}), data, run, score_test=False)
    with join_world() as world:
        model = load_model(run).ready(world.device)
        tally = evaluate_split(model, load_index(data).splits["val"], world, adaptation="ccl").tally
    results = tally.results(model.threshold.source)
    return {key: results[key] for key in SCORES} | {"run": str(run)}


def one_training_per_trial(data: Path, out: Path, epochs: int, cpus: int | None, reuse: bool) -> None:
    with cluster.private_ray(cpus):
        from ray import tune

        trial = tune.with_parameters(train_and_score, data=data, out=out, epochs=epochs)
        results = tune.Tuner(
            tune.with_resources(trial, cluster.share_out(1, None, None).bundle),
            param_space={PAPER_SETTINGS[name]: tune.grid_search(values) for name, values in GRID.items()},
            tune_config=tune.TuneConfig(metric=SCORES[0], mode="max", reuse_actors=reuse),
            run_config=tune.RunConfig(storage_path=str(out / "tune"), verbose=0),
        ).fit()

    from ccl.commands.evaluate import evaluate

    evaluate(results.get_best_result().metrics["run"], data, out / "test", adapt="ccl")
    with (out / "trials.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*PAPER_SETTINGS.values(), *SCORES], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(result.config | result.metrics for result in results)


def timed(module: list[str], out: Path, shared: list[str]) -> tuple[float, list[list[float]]]:
    """Seconds of one command, and each trial's settings and scores."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *module, "--out", out, *shared], capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr)
    with (out / "trials.csv").open(newline="") as file:
        columns = (*PAPER_SETTINGS.values(), *SCORES)
        return seconds, sorted([float(row[key]) for key in columns] for row in csv.DictReader(file))


def compare(scale: float, epochs: int, cpus: int | None, baselines: list[str]) -> None:
    import numpy as np

    from benchmarks.harness import save
    from ccl.data.index import load_index
    from ccl.data.scenes import write_scenes

    with tempfile.TemporaryDirectory() as name, cluster.environment({"CCL_CACHE": f"{name}/cache"}):
        folder = Path(name)
        size = {"train_images": write_scenes(folder / "scenes", scale=scale)["train"], "epochs": epochs}
        load_index(folder / "scenes")  # or the first side would pay for checking the images
        shared = ["--data", str(folder / "scenes"), *(["--cpus", str(cpus)] if cpus else [])]
        grid = [text for key, values in GRID.items() for text in (f"--{key}", str(values))]
        ours, scores = timed(
            ["ccl", "tune", "--recipe", "demo", "--train.epochs", str(epochs), *grid], folder / "ccl", shared
        )
        results = json.loads((folder / "ccl" / "results.json").read_text())
        rows = [
            {
                "search": "ccl tune",
                **size,
                "trials": len(scores),
                "trainings": results["trainings"],
                "seconds": ours,
            }
        ]
        for kind in baselines:
            seconds, theirs = timed(
                ["benchmarks.tune", "--run", kind, "--epochs", str(epochs)], folder / kind, shared
            )
            rows.append(
                {"search": BASELINES[kind], **size, "trials": len(theirs), "trainings": len(theirs)}
                | {"seconds": seconds, "speedup": seconds / ours}
                | {"largest_score_gap": float(np.abs(np.subtract(scores, theirs)).max())}
            )
    save("tune", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of the scenes; 1 is `ccl scenes`")
    parser.add_argument("--epochs", type=int, default=load_recipe("demo").train.epochs)
    parser.add_argument("--cpus", type=int, help="default: all")
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--run", choices=BASELINES, help="run this baseline alone, on --data and into --out")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    if flags.run:
        one_training_per_trial(
            flags.data.absolute(), flags.out.absolute(), flags.epochs, flags.cpus, flags.run == "warm"
        )
    else:
        compare(flags.scale, flags.epochs, flags.cpus, flags.baselines)


if __name__ == "__main__":
    main()

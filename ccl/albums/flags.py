"""The grammar of `ccl albums`. Every setting of `AlbumConfig` is a dotted flag."""

from pathlib import Path

from ccl.albums.config import VARIANTS, AlbumConfig
from ccl.flags import Commands, Parser, count

DEFAULT_RECIPE = "albums/default"
EXTRACTION = ("features.loader", "features.workers", "features.batch_size")
OBJECTIVES = ("mean_precision", "accuracy")
PAPER_SETTINGS = {
    "lambda": "loss.sharpness",
    "delta": "loss.delta",
    "mu_as": "loss.mu_as",
    "mu_sim": "loss.mu_sim",
}


def _features(parser: Parser) -> None:
    parser.data()
    parser.out("the folder for the features, which `--data` of the other commands then takes")
    parser.settings(("features.",), AlbumConfig)


def _train(parser: Parser, out: str = "the run folder; the same command resumes the run in it") -> None:
    parser.recipe(DEFAULT_RECIPE, AlbumConfig)
    parser.data()
    parser.out(out)
    parser.settings(("seed", "features.", "model.", "loss.", "train.", "eval."), AlbumConfig)


def _evaluate(parser: Parser) -> None:
    text = "run folders or model files; several, such as one recipe's seeds, give a mean and a spread"
    parser.add_argument("--model", nargs="+", action="extend", required=True, help=text)
    parser.data()
    parser.out()
    parser.add_argument("--split", choices=("val", "test", "all"), default="test")
    parser.settings((*EXTRACTION, "eval.head", "eval.holdout", "eval.cut", "eval.tie_noise"), AlbumConfig)


def _rank(parser: Parser) -> None:
    parser.add_argument(
        "album", type=Path, metavar="FOLDER", help="one album's photos, or a .npy file of features"
    )
    parser.add_argument("--model", required=True, help="a run folder or a model.safetensors file")
    parser.out("the folder for results.json and the page (default: print the JSON)", required=False)
    parser.settings((*EXTRACTION, "eval.head"), AlbumConfig)


def _tables(parser: Parser) -> None:
    parser.add_argument("--seeds", type=count, default=5, metavar="N", help="runs of each row (default: 5)")
    text = f"some of {', '.join(VARIANTS)} (default: all that the data allows)"
    parser.add_argument("--models", nargs="+", choices=VARIANTS, metavar="NAME", help=text)
    _train(parser, "the folder for the runs; the same command resumes")


def _tune(parser: Parser) -> None:
    add = parser.search(PAPER_SETTINGS)
    text = "the validation metric to maximise (default: mean_precision where there are scores, else accuracy)"
    add("--objective", choices=OBJECTIVES, help=text)
    _train(parser, "the search's folder; the same command resumes the search in it")


def _generate(parser: Parser) -> None:
    parser.out("a new folder for the data set")
    parser.settings(("seed",), AlbumConfig)


COMMANDS: Commands = {
    "features": ("Extract the features of a folder of albums, once.", _features),
    "train": (
        "Train, keep the best epoch, then evaluate. `deepspeed ccl/train.py` takes the same flags.",
        _train,
    ),
    "evaluate": ("Score one model, or several seeds, on a data set.", _evaluate),
    "rank": ("Name one album's event and order its photos.", _rank),
    "tables": ("Train every model over several seeds, and lay out the paper's Tables 1 to 4.", _tables),
    "tune": ("Search for the best settings with Ray Tune, on validation albums.", _tune),
    "generate": ("Generate albums whose important photos are known.", _generate),
}

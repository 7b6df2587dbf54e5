"""The command line's grammar. Every setting of `Config` is a dotted flag."""

import argparse
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import ccl
from ccl.config import HEATMAP, Config, Section
from ccl.errors import UserError
from ccl.recipes import recipe_names, setting_fields, suggest

DEFAULT_RECIPE = "default"
EVALUATION = (
    "seed",
    "eval.",
    "model.image_size",
    "adapt.",
    "loss.backend",
    "loader.backend",
    "loader.workers",
    "train.precision",
)
OBJECTIVES = ("max_box_acc_v2", "max_box_acc", "pxap", "top1_cls")  # none needs a fixed threshold
PAPER_SETTINGS = {
    "alpha": "loss.alpha",
    "beta": "adapt.beta",
    "delta": "adapt.delta",
    "temperature": "adapt.temperature",
}
TABLES = ("I", "II", "III", "IV", "V", "VI", "VII")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # launchers pass it

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")

    def settings(self, prefixes: tuple[str, ...] = ("",), kind: type[Section] = Config) -> None:
        group = self.add_argument_group(
            "settings", "Each overrides the recipe or the saved model; `null` unsets one."
        )
        for name, field in setting_fields(kind).items():
            if name.startswith(prefixes):
                choices = (
                    typing.get_args(field.annotation)
                    if typing.get_origin(field.annotation) is typing.Literal
                    else ()
                )
                value = "|".join(choices) or ("true|false" if field.annotation is bool else "VALUE")
                text = (field.description or "").replace("%", "%%")
                group.add_argument(
                    f"--{name}", type=_or_none, default=argparse.SUPPRESS, metavar=value, help=text
                )

    def switch(self, flag: str, default: bool, text: str) -> None:
        self.add_argument(
            flag, type=_boolean, nargs="?", const=True, default=default, metavar="true|false", help=text
        )

    def recipe(self, default: str = DEFAULT_RECIPE, kind: type[Section] = Config) -> None:
        text = f"a YAML file, or one of {', '.join(recipe_names(kind))} (default: %(default)s)"
        self.add_argument("--recipe", default=default, help=text)

    def model(self) -> None:
        text = "a run folder, a model.safetensors file, or a timm name such as resnet50.tv_in1k"
        self.add_argument("--model", required=True, help=text)

    def data(self) -> None:
        self.add_argument(
            "--data", type=_folder, required=True, help="the data set's folder, in any known layout"
        )

    def out(self, text: str = "the folder for the results", required: bool = True) -> None:
        self.add_argument("--out", type=Path, required=required, help=text)

    def search(self, paper_settings: Mapping[str, str]) -> Callable[..., Any]:
        """The flags of any search. Returns the `add_argument` of their group."""
        add = self.add_argument_group(
            "search", "With no values and no --space, the search is a grid that covers the paper's values."
        ).add_argument
        for name, setting in paper_settings.items():
            text = (
                f"values of {setting}: a list, '[0.1, 0.2]', or a range, '{{low: 0.01, high: 1, log: true}}'"
            )
            add(f"--{name}", metavar="VALUES", help=text)
        add("--space", type=Path, metavar="FILE", help="YAML that gives any setting a list or a range")
        text = "how many to draw, if a training setting has a range (default: 8)"
        add("--trainings", type=count, default=8, metavar="N", help=text)
        text = "the first epoch at which ASHA may stop a training (default: a quarter)"
        add("--grace_epochs", type=count, metavar="N", help=text)
        self.switch("--early_stop", True, "let ASHA stop poor trainings (default: true)")
        resource = self.add_argument_group("resources").add_argument
        resource(
            "--address", help="a Ray cluster's HOST:PORT, or auto (default: a private Ray on this machine)"
        )
        for flag, default, text in (
            ("--cpus", None, "cores that the private Ray may use (default: all)"),
            ("--ranks", 1, "DeepSpeed ranks of each training (default: 1)"),
            ("--cpus_per_rank", None, "default: 1, or with GPUs an equal share of the cores"),
        ):
            resource(flag, type=count, default=default, metavar="N", help=text)
        resource(
            "--gpus_per_rank", type=float, metavar="SHARE", help="0 to 1 (default: 1 where there are GPUs)"
        )
        return add

    def commands(self, commands: "Commands") -> None:
        choices = self.add_subparsers(required=True, metavar="COMMAND")
        for name, (summary, define) in commands.items():
            parser = choices.add_parser(name, help=summary, description=summary)
            parser.set_defaults(parser=parser)
            define(parser)


Commands = dict[str, tuple[str, Callable[[Parser], None]]]  # each one's summary, and what defines its flags


def parse(argv: Sequence[str], commands: Commands) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The command, such as `albums train`; its own arguments; and the settings that were overridden."""
    parser = Parser(prog="ccl", description=ccl.__doc__)
    parser.add_argument("--version", action="version", version=ccl.__version__)
    parser.commands(commands)
    namespace, unknown = parser.parse_known_args(argv)
    arguments = vars(namespace)
    chosen = arguments.pop("parser")
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise UserError(
            f"`{chosen.prog}` does not take {flag}{suggest(flag, list(chosen._option_string_actions))}"
        )
    del arguments["local_rank"]
    overrides = {name: arguments.pop(name) for name in list(arguments) if name == "seed" or "." in name}
    return chosen.prog.removeprefix("ccl "), arguments, overrides


def _train(parser: Parser) -> None:
    parser.recipe()
    parser.data()
    parser.out("the run folder; the same command resumes the run in it")
    parser.settings()


def _evaluate(parser: Parser) -> None:
    parser.model()
    parser.data()
    parser.out()
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--protocol", choices=("whole", "crop"), default="whole", help="crop is the paper's")
    parser.add_argument(
        "--adapt", choices=("none", "ccl", "tent"), help="adapt a copy of the model while testing"
    )
    parser.switch(
        "--save_scoremaps", False, "write each map to OUT/scoremaps, for `ccl score` or wsolevaluation"
    )
    parser.settings(EVALUATION)


def _tune(parser: Parser) -> None:
    parser.recipe()
    parser.data()
    parser.out("the search's folder; the same command resumes the search in it")
    add = parser.search(PAPER_SETTINGS)
    text = "the validation metric to maximise (default: %(default)s)"
    add("--objective", choices=OBJECTIVES, default=OBJECTIVES[0], help=text)
    add("--adapt", choices=("none", "ccl", "tent"), default="ccl", help="how trials adapt (default: ccl)")
    text = "how many to draw, if a setting that needs no training has a range (default: 12)"
    add("--trials_per_training", type=count, default=12, metavar="N", help=text)
    parser.settings()


def _reproduce(parser: Parser) -> None:
    parser.add_argument("--table", type=str.upper, choices=TABLES, required=True)
    parser.data()
    parser.out("the folder for the runs; the same command resumes, and tables share their runs")
    parser.add_argument("--seeds", type=count, default=3, metavar="N", help="runs of each row (default: 3)")
    text = "run the rows on this recipe, in place of the paper's backbones"
    parser.add_argument("--recipe", dest="base", metavar="RECIPE", help=text)
    parser.settings()


def _locate(parser: Parser) -> None:
    parser.add_argument("inputs", nargs="+", type=Path, metavar="IMAGE_OR_FOLDER")
    parser.model()
    parser.out()
    parser.add_argument(
        "--overlays", type=_boolean, default=True, metavar="true|false", help="draw each photo"
    )
    parser.add_argument(
        "--heatmaps", type=_boolean, default=False, metavar="true|false", help="save grey PNG maps"
    )
    parser.settings((*HEATMAP, "eval.batch_size", "train.precision"))


def _score(parser: Parser) -> None:
    parser.add_argument(
        "--scoremap_root", type=_folder, required=True, help="holds one <image id>.npy per image"
    )
    parser.add_argument("--metadata_root", type=_folder, default="metadata")
    parser.add_argument("--mask_root", type=Path, default="dataset", help="masks lie under its OpenImages/")
    parser.add_argument("--dataset_name", help="such as CUB, ILSVRC or OpenImages")
    parser.add_argument("--split", default="test")
    parser.out(required=False)
    parser.add_argument("--cam_curve_interval", type=float, default=0.01, help="step between thresholds")
    parser.switch("--multi_contour_eval", False, "`localization` takes any contour, not only the largest")
    parser.switch("--multi_iou_eval", False, "`localization` is the mean over --iou_threshold_list")
    parser.add_argument("--iou_threshold_list", type=int, nargs="+", default=[30, 50, 70])
    parser.add_argument(
        "--threshold", type=float, help="the fixed threshold of GT-known, from your validation"
    )


def _compare(parser: Parser) -> None:
    parser.add_argument("first", type=_folder, help="a folder written by train, evaluate or score")
    parser.add_argument("second", type=_folder)
    parser.out(required=False)


def _check(parser: Parser) -> None:
    parser.data()
    parser.out()


def _export(parser: Parser) -> None:
    parser.model()
    parser.out("the .onnx file")
    parser.settings(HEATMAP)


def _fetch(parser: Parser) -> None:
    parser.recipe()
    parser.add_argument("--model", help="a timm name, in place of the recipe's backbone")
    parser.settings(("model.backbone", "eval.guide"))


def _scenes(parser: Parser) -> None:
    parser.out("a new folder for the data set")
    parser.settings(("seed",))


COMMANDS: Commands = {
    "train": ("Train on class labels, then evaluate. `deepspeed ccl/train.py` takes the same flags.", _train),
    "evaluate": ("Score a model on a data set, with or without test-time adaptation.", _evaluate),
    "tune": ("Search for the best settings with Ray Tune, on validation images.", _tune),
    "reproduce": ("Run a table of the paper over several seeds, beside its figures.", _reproduce),
    "locate": ("Name and box the object in each photo.", _locate),
    "score": ("Score any method's saved maps, with wsolevaluation's flags and files.", _score),
    "compare": ("Compare two evaluations image by image.", _compare),
    "check": ("List everything that is wrong with a data set.", _check),
    "export": ("Write a model as ONNX.", _export),
    "fetch": ("Download pretrained weights ahead, for nodes without a network.", _fetch),
    "doctor": (
        "Check this machine's kernels, loader and collectives.",
        lambda parser: parser.out(required=False),
    ),
    "scenes": ("Generate the small data set that the demo recipe trains on.", _scenes),
}


def _or_none(text: str) -> str | None:
    return None if text.lower() == "null" else text


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower()[0] in "ty1"


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _folder(text: str) -> Path:
    if not Path(text).expanduser().is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).expanduser()

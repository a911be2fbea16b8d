"""The flags and their help. Imports nothing heavy, so that --help is instant."""

import argparse
import os
from pathlib import Path
from typing import Any, NoReturn

from normfold import __version__
from normfold.passes.registry import RULES
from normfold.targets.catalog import FAMILIES

_EXITS = """
exit status:
  0  done; for check, the models agree
  1  the models differ, and optimize writes nothing; or a model is too slow
  2  bad input or usage
  3  could not tell, or a provider that was asked for is absent"""


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, as all other errors are."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"normfold: error: {message}; see `{self.prog} --help`\n")


def _examples(*lines: str) -> str:
    return "examples:\n" + "".join(f"  normfold {line}\n" for line in lines)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="normfold",
        description="Fold, fuse and verify the normalization layers of ONNX models.",
        epilog=_examples("optimize model.onnx", "check model.onnx model.opt.onnx") + _EXITS,
    )
    parser.add_argument("--version", action="version", version=f"normfold {__version__}")
    parser.add_argument("-q", "--quiet", action="store_true", help="print nothing but problems")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *examples: str) -> argparse.ArgumentParser:
        epilog = _examples(*(f"{name} {example}" for example in examples))
        epilog += "\nrules:\n" * (name == "optimize")
        epilog += "".join(f"  {r:<11} {what}\n" for r, what in RULES.items() if name == "optimize")
        added = commands.add_parser(name, help=summary, description=summary, epilog=epilog + _EXITS)
        added.add_argument(
            "-q",
            "--quiet",
            action="store_true",
            default=argparse.SUPPRESS,
            help="print nothing but problems",
        )
        return added

    optimize = command(
        "optimize",
        "fold and fuse norms, switch to eval mode, and check the result",
        "model.onnx",
        "model.onnx out.onnx --target tensorrt:10.3 --report report.html",
        "export/ --output-dir optimized/",
        "model.onnx --calibrate batches/ --inputs sample.npz",
    )
    flag = optimize.add_argument
    optimize.usage = (
        "normfold optimize MODEL [OUTPUT] [flags]\n"
        "       normfold optimize PATH ... --output-dir DIR [flags]"
    )
    flag(
        "paths",
        nargs="+",
        metavar="MODEL [OUTPUT]",
        help="default OUTPUT: NAME.opt.onnx beside MODEL",
    )
    flag("--output-dir", metavar="DIR", help="take any files and folders, and mirror them there")
    flag(
        "-o",
        "--output",
        help="like OUTPUT, but replaces any file there, not only an earlier result",
    )
    _add_rewrite_flags(optimize)
    flag(
        "--precision",
        choices=("float16-safe", "float16"),
        help="scale what would overflow in float16; the second also converts",
    )
    flag(
        "--keep-float32",
        action="append",
        metavar="OP|NODE",
        help="with --precision float16: leave these in float32",
    )
    flag("--float16-io", action="store_true", help="with it: make inputs and outputs float16 too")
    flag("--calibrate", action="append", metavar="DATA", help="measure BatchNorm statistics anew")
    flag("--no-check", dest="check", action="store_false", help="skip every numeric check")
    flag("--strict", action="store_true", help="if the check cannot tell, write nothing and exit 3")
    flag("--external-data", action="store_true", help="write the weights to OUTPUT.data")
    _add_run_flags(optimize)

    check = command(
        "check",
        "tell whether two models compute the same, and if not, in which layer",
        "model.onnx model.opt.onnx",
        "a.onnx b.onnx --provider cpu --provider cuda --report parity.xml",
        "model.onnx model.int8.onnx --lossy --inputs sample.npz",
        "decoder.onnx decoder.int4.onnx --prompts prompts.txt --max-kl 0.1",
        "golden/ model.onnx",
    )
    flag = check.add_argument
    flag(
        "reference",
        metavar="REFERENCE",
        help="a model, a folder of them, recorded outputs, or a transformers checkpoint",
    )
    flag("candidate", metavar="CANDIDATE")
    flag("--eval", action="store_true", help="switch both models to eval mode first")
    flag("--save-inputs", metavar="FILE.npz", help="keep the inputs that show a mismatch")
    flag("--adapt", action="store_true", help="compare across other names, order, types and sizes")
    flag("--output", action="append", metavar="NAME", help="judge only this output; repeatable")
    flag("--reference-provider", metavar="NAME", help="default: the same as the candidate's")
    flag = check.add_argument_group("float16 and quantized candidates").add_argument
    flag("--lossy", action="store_true", help="allow the loss that the number formats must cause")
    for figure, number, meaning in (
        ("snr", "DB", "signal-to-noise of each output, or of one; repeatable; implies --lossy"),
        ("cosine", "X", "likewise, the centred cosine"),
        ("top1", "X", "likewise, top-1 agreement, from 0 to 1"),
    ):
        flag(f"--min-{figure}", action="append", metavar=f"[OUTPUT:]{number}", help=meaning)
    flag(
        "--max-kl",
        action="append",
        metavar="[OUTPUT:]X",
        help="likewise, the mean KL divergence of a language model's logits, in nats",
    )
    _add_step_flags(check)
    _add_run_flags(check)

    record = command(
        "record",
        "store inputs and outputs, to check later models and runtimes against",
        "model.onnx golden/ --inputs sample.npz",
    )
    record.add_argument("model", metavar="MODEL")
    record.add_argument(
        "folder",
        metavar="FOLDER",
        help="an earlier recording there is replaced, but no data set that you added or changed",
    )
    record.add_argument("--eval", action="store_true", help="switch the model to eval mode first")
    _add_step_flags(record)
    _add_run_flags(record)

    inspect = command(
        "inspect",
        "list the norms and what optimize would do with each; changes nothing",
        "model.onnx",
        "model.onnx --target generic --json",
    )
    inspect.add_argument("model", metavar="MODEL")
    inspect.add_argument("--json", action="store_true", help="print the report as JSON")
    _add_rewrite_flags(inspect)
    inspect.add_argument(
        "--inputs", action="append", metavar="DATA", help="to measure the peaks for float16 on"
    )
    inspect.add_argument(
        "--python", metavar="PATH", help="take versions from this interpreter's runtimes"
    )

    bench = command(
        "bench",
        "time models against the first one",
        "model.onnx model.opt.onnx",
        "model.onnx model.opt.onnx --threads 1 --threads 4 --shape x:8,3,224,224",
    )
    flag = bench.add_argument
    flag("models", nargs="+", metavar="MODEL")
    flag("--threads", action="append", type=int, metavar="N", help="repeatable; default: 1")
    flag(
        "--seconds", type=float, default=3.0, help="for each provider and thread count; default: 3"
    )
    flag(
        "--adapt", action="store_true", help="time models whose inputs differ in name, type or size"
    )
    flag("--min-speedup", type=float, metavar="X", help="exit 1 if a whole interval lies below X")
    _add_step_flags(bench)
    _add_run_flags(bench)

    arguments, extra = parser.parse_known_args(argv)
    if arguments.command == "optimize":  # argparse cannot place a path that comes after a flag.
        arguments.paths += [item for item in extra if not item.startswith("-")]
        extra = [item for item in extra if item.startswith("-")]
    if extra:
        commands.choices[arguments.command].error(f"unrecognized arguments: {' '.join(extra)}")
    if arguments.command == "optimize":
        _place_paths(arguments, optimize)
    return arguments


def _place_paths(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    if arguments.output_dir is not None:
        if arguments.output is not None or not arguments.output_dir:
            parser.error("give --output-dir a folder, and no -o")
        return
    arguments.model, *rest = arguments.paths
    if rest[1:] or (arguments.model and Path(arguments.model).is_dir()):
        parser.error("a folder, or several models, need --output-dir DIR")
    arguments.destination = rest[0] if rest else None
    outputs = [path for path in (arguments.destination, arguments.output) if path is not None]
    if len(outputs) > 1:
        parser.error("give OUTPUT or -o, not both")
    if any(not path or path.endswith(("/", os.sep)) for path in outputs):
        parser.error(f"the output {outputs[0]!r} names no file")


def reports_in(argv: list[str] | None) -> tuple[list[str], list[str]]:
    """The paths given to --report and all other arguments, even if the command line is wrong."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--report", action="append", nargs="?", default=[])
    found, others = parser.parse_known_args(argv)
    return list(filter(None, found.report)), others


def _add_rewrite_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag(
        "--target",
        action="append",
        default=[],
        metavar="NAME[:VERSION]",
        help=f"where the result must run; repeatable: {', '.join(FAMILIES)}; default: onnxruntime",
    )
    flag(
        "--opset",
        type=lambda text: int(text) if text.isdecimal() else text,
        default="auto",
        metavar="auto|keep|N",
        help="default: raise it as far as a fusion needs, if that is safe",
    )
    flag(
        "--fold-scales",
        action="store_true",
        help="fold plain scales even where that costs int8 accuracy",
    )
    flag(
        "--freeze-weights",
        action="store_true",
        help="make constants of weights that are also listed as inputs",
    )
    flag(
        "--simplify",
        action="store_true",
        help="also fold constants, and drop dead and doubled nodes",
    )
    flag("--skip", action="append", default=[], metavar="RULE", help="repeatable")


def _add_step_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("decoders and other models with a state").add_argument
    flag("--steps", type=int, metavar="N", help="run N steps; each model carries its own state")
    flag("--prompts", metavar="FILE", help="text, one prompt a line; implies --steps 24")
    flag("--tokenizer", metavar="FILE", help="default: the tokenizer.json beside the model")


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("running models").add_argument
    flag(
        "--inputs",
        action="append",
        metavar="DATA",
        help="an .npz, a folder of .npz or of test_data_set_N, NAME:FILE.npy, "
        "or Polygraphy's .json; repeatable",
    )
    flag("--shape", action="append", help="NAME:1,3,224,224 or DIM=128; repeatable")
    flag(
        "--range",
        action="append",
        metavar="NAME:LOW,HIGH",
        help="the values of an input; repeatable",
    )
    flag(
        "--state",
        action="append",
        metavar="OUTPUT:INPUT",
        help="a state that the graph does not show; repeatable",
    )
    flag(
        "--provider",
        action="append",
        metavar="NAME",
        help="cpu (default), cuda, openvino, or any provider or plugin of onnxruntime; repeatable",
    )
    flag(
        "--provider-option",
        action="append",
        metavar="[NAME:]KEY=VALUE",
        help="an option of the provider, as in device_id=1; repeatable",
    )
    flag("--python", metavar="PATH", help="run models with the runtimes of this interpreter")
    flag("--seed", type=int, default=0, metavar="N", help="for made-up inputs and random ops")
    flag("--rtol", type=float, metavar="X", help="judge by this tolerance, as numpy.allclose does")
    flag("--atol", type=float, metavar="X", help="likewise")
    flag(
        "--custom-ops", action="append", metavar="LIBRARY", help="a library for onnxruntime to load"
    )
    flag("--report", action="append", metavar="FILE", help=".json, .xml (JUnit), .md or .html")

"""Run by an engine's own Python: `check_arguments.py ENGINE COMMANDS.json REFUSALS.json`."""

import contextlib
import io
import json
import sys
from pathlib import Path


def vllm_checker():
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser())

    def check(words):
        arguments = parser.parse_args(["--model", *words[2:]])
        validate_parsed_serve_args(arguments)
        AsyncEngineArgs.from_cli_args(arguments).create_engine_config()

    return check


def sglang_checker():
    from sglang.srt.server_args import prepare_server_args

    def check(words):
        arguments = prepare_server_args(words[3:])
        arguments.resolve_once()
        arguments.check_server_args()

    return check


if __name__ == "__main__":
    check, refusals = {"vllm": vllm_checker, "sglang": sglang_checker}[sys.argv[1]](), []
    for command in json.loads(Path(sys.argv[2]).read_text()):
        with contextlib.redirect_stderr(io.StringIO()) as said:
            try:
                check(command)
                refusals.append(None)
            except (Exception, SystemExit) as error:
                refusals.append(
                    f"{error!r} {said.getvalue()[-300:] if isinstance(error, SystemExit) else ''}"
                )
    Path(sys.argv[3]).write_text(json.dumps(refusals))

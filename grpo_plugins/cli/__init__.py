"""The `grpo-plugins` command. Each command imports its heavy modules when it runs."""

import errno
import sys

import typer

from grpo_plugins.cli.check import check
from grpo_plugins.cli.evaluate import evaluate
from grpo_plugins.cli.listing import list_plugins
from grpo_plugins.cli.new import new
from grpo_plugins.cli.openrlhf import openrlhf
from grpo_plugins.cli.plan import plan
from grpo_plugins.cli.prepare import prepare
from grpo_plugins.cli.rephrase import rephrase
from grpo_plugins.cli.report import report
from grpo_plugins.cli.show import show
from grpo_plugins.cli.sweep import sweep
from grpo_plugins.cli.train import train
from grpo_plugins.errors import GrpoError, RunFailed

app = typer.Typer(
    help="Plan, run, compare and write GRPO variants.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train)
app.command()(check)
app.command()(sweep)
app.command("eval")(evaluate)
app.command("list")(list_plugins)
app.command()(prepare)
app.command()(rephrase)
app.command()(plan)
app.command()(show)
app.command()(report)
app.command()(new)
app.add_typer(openrlhf, name="openrlhf")


def main() -> None:
    try:
        app()
    except GrpoError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status if isinstance(error, RunFailed) else 2)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(f"error: Cannot write {error.filename or 'the output'}: {error.strerror}.", file=sys.stderr)
        sys.exit(2)

"""The `nightrec` command. Subcommands import large libraries lazily, for a fast startup."""

import atexit
import gc
import sys

import typer

from nightrec.deployments import terminal
from nightrec.deployments.cli import erasure, ingest, init, lists, pipeline, releases
from nightrec.recmodels.algorithms.torch_environment import configure_torch_environment
from nightrec.schemas.errors import CrashError, NightrecError
from nightrec.tasks.runtime.environment import configure_process
from nightrec.tasks.store.temp_directories import delete_abandoned_directories

# Importing the libraries allocates millions of long-lived objects. At the default threshold, and
# again at exit, the garbage collector would spend seconds scanning them.
_GC_THRESHOLD = 100_000

app = typer.Typer(
    help="Turn interaction logs into tested, explained recommendations, every night.",
    epilog=(
        "Exit codes: 0 done, 1 crash, 2 wrong call or config, 3 bad data, 4 refused by the gate."
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in (init, pipeline, ingest, releases, lists, erasure):
    app.add_typer(_module.app)


def main() -> None:
    """Run the command in `sys.argv`, and convert any error to a message and an exit code."""
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    configure_process()
    configure_torch_environment()
    try:
        delete_abandoned_directories()
        app()
    except OSError as error:
        terminal.print_error(
            f"Error: {error}. Check the path, its permissions and the disk's free space."
        )
        sys.exit(1)
    except NightrecError as error:
        _exit_with_error(error)
    except Exception as error:
        _exit_with_error(CrashError.from_exception(error))


def _exit_with_error(error: NightrecError) -> None:
    terminal.print_error(f"Error: {error}")
    if isinstance(error, CrashError):
        print(error.frames, file=sys.stderr)
        if sys.stderr.isatty():
            terminal.print_error(error.private_message)
    sys.exit(error.exit_code)

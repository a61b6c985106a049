"""Output and warnings of the command line."""

import io
import sys


def print_warning(text: str) -> None:
    print(f"sitegraph: warning: {text}", file=sys.stderr)


def print_output(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a replacement such as StringIO has no `reconfigure`
        sys.stdout.reconfigure(errors="replace")
    if hasattr(text, "__rich__"):
        from rich.console import Console

        Console(soft_wrap=True).print(text.__rich__())
    else:
        print(text)

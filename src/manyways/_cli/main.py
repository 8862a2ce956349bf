"""The `manyways` command."""

import importlib

import click

_COMMANDS = ("batch", "bench", "label", "race", "serve", "tune")


class _Commands(click.Group):
    """It imports only the command that is run, so that each starts sooner and stays smaller."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f".{cmd_name}", __package__)
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="manyways")
def main() -> None:
    """Spend extra model calls to get better answers."""

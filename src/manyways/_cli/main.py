"""The `manyways` command."""

import click

from .batch import batch
from .bench import bench
from .label import label
from .race import race
from .serve import serve
from .tune import tune


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="manyways")
def main() -> None:
    """Spend extra model calls to get better answers."""


main.add_command(batch)
main.add_command(label)
main.add_command(race)
main.add_command(bench)
main.add_command(tune)
main.add_command(serve)

from typer.testing import CliRunner


def invoke(app, *arguments, stdin=None):
    """Runs a command in this process and returns its standard output. Its errors are raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout

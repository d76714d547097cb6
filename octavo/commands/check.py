"""`octavo check`"""

from dataclasses import dataclass

from lm_core.errors import require
from octavo.checking import check
from octavo.commands import terminal
from octavo.commands.flags import ConfigFlags, parse, pop_config
from octavo.config_files import load_config


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Test the parts of --config=FILE at a tiny size, with no data. Exits with 2 if a contract is broken."""

    config: ConfigFlags
    json: bool = False
    """Print one JSON value."""


def main(arguments: list[str]) -> None:
    name, arguments = pop_config(arguments)
    require(name or {"-h", "--help"} & set(arguments), "Pass the config to check as --config=FILE.")
    flags = parse(Flags, "check", arguments, Flags(config=load_config(name or "moe")))
    findings = check(flags.config)
    if flags.json:
        terminal.print_json([finding._asdict() for finding in findings])
    else:
        rows = (
            (name, f"{status}: {detail}" if status == "not checked" else status) for name, status, detail in findings
        )
        terminal.print_table(("contract", "result"), rows)
    broken = [f"{name}: {detail.rstrip('.')}." for name, status, detail in findings if status == "broken"]
    require(not broken, "\n  ".join(["This config breaks a contract.", *broken]))

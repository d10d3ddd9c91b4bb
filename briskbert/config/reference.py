"""Prints docs/options.md: `make docs`."""

from briskbert.config.catalog import OPTIONS, SECTIONS
from briskbert.config.declare import Option, flag
from briskbert.config.defaults import DEFAULTS_2020, default_values
from briskbert.config.flags import shown_default

_OPENING = """\
# Options

Generated from `briskbert/config/` by `make docs`.

Flags beat the `--config` preset, which beats the defaults. A preset's key is the flag's name with underscores.
Choices are case-insensitive. A true-or-false flag means true when it stands alone, except `--update-embedding-dict`,
which then means false, as it did in 2020. [Presets](pretraining.md#presets) describes the files.
"""


def _default(option: Option) -> str:
    parts = [shown_default(option)]
    for label, task in (("SQuAD", "SQUAD"), ("tables", "CLASSIFICATION")):
        value = default_values("current", task)[option.key]
        if value != option.default:
            parts.append(f"{label}: {str(value).lower()}")
    if option.key in DEFAULTS_2020:
        value = DEFAULTS_2020[option.key]
        parts.append(f"2020: {str(value).lower() if isinstance(value, bool) else value}")
    return "; ".join(filter(None, parts))


def _meaning(option: Option) -> str:
    parts = [option.help]
    if option.choices:
        parts.append(f"One of {', '.join(option.choices)}.")
    if option.scope:
        parts.append(f"Applies to {option.scope.value}.")
    parts += [f"Also `{alias if alias.endswith('_') else flag(alias)}`." for alias in option.aliases]
    return " ".join(parts)


def options_page() -> str:
    lines = [_OPENING]
    for name, section in SECTIONS.items():
        lines += [f"## {section.__doc__}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `{o.flag}` | {_default(o)} | {_meaning(o)} |" for o in OPTIONS.values() if o.section == name]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(options_page(), end="")

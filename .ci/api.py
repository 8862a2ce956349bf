"""Fail if a public name or argument in public_api.txt is gone, so that none goes by accident.

To remove one on purpose, put the upgrade step in the changelog and run this with `--update`.
"""

import argparse
import re
import sys
from pathlib import Path

import griffe

ROOT = Path(__file__).parent.parent
BASELINE = ROOT / ".ci/public_api.txt"
HEADER = "# The public API in outline. `python .ci/api.py --update` writes this file."
# Users are handed these, and never import them.
HANDED_OUT = {
    "_engine.run.Run": "run",
    "_observe.waterfall.Waterfall": "waterfall",
    "_experiments.comparison.Variant": "variant",
    "_experiments.comparison.Sample": "sample",
    "_experiments.pool_file.Sample": "pooled_sample",
    "_errors.PausedCall": "paused_call",
    "_experiments.reward_errors.ErrorRates": "error_rates",
    "_workspace.check.Check": "check",
}
PUBLIC = re.compile(r"[^_].*|__(init|new|call|a?enter|a?iter|contains|[gs]etitem)__")


def outline():
    """The package as Python source with only names and parameters, wherever they are defined."""
    package = griffe.load("manyways", search_paths=[ROOT / "src"], resolve_aliases=True)
    public = [module for name, module in sorted(package.modules.items()) if name[0] != "_"]
    lines, seen = [HEADER], {}
    for module in package, *public:
        lines.append(f"class {module.name}:")
        for name in sorted(map(str, module.exports)):
            if (member := module[name]).is_module:
                continue
            if name == "Run":  # it is handed out, and described below
                lines.append("    Run: ...")
            elif first := seen.get(member.canonical_path):
                lines.append(f"    {name} = {first}")
            else:
                seen[member.canonical_path] = f"{module.name}.{name}"
                lines += describe(name, member, "    ")
    for path, name in HANDED_OUT.items():
        built = re.compile(r" *def __(init|enter)__").match  # which only our own code does
        lines += [line for line in describe(name, package[path], "") if not built(line)]
    return "\n".join(lines) + "\n"


def describe(name, member, indent):
    if member.is_function:
        return [f"{indent}def {name}({', '.join(parameters(member))}): ..."]
    if not member.is_class:
        return [f"{indent}{name}: ..."]
    lines = [f"{indent}class {name}:"]
    for inner, value in sorted(member.all_members.items()):
        if PUBLIC.fullmatch(inner):
            lines += describe(inner, value, indent + "    ")
    return lines if lines[1:] else [f"{lines[0]} ..."]


def parameters(function):
    def of(kind):
        listed = [p for p in function.parameters if p.kind.name == kind and p.name[0] != "_"]
        return [p.name if p.required else f"{p.name}=..." for p in listed]

    first = [*of("positional_only"), "/"] if of("positional_only") else []
    # Not `**`, into which griffe would let a removed argument fall unreported.
    keywords = of("keyword_only") + ["ANY_KEYWORD=..."] * len(of("var_keyword"))
    star = ["*args"] if of("var_positional") else ["*"] if keywords else []
    return [*first, *of("positional_or_keyword"), *star, *keywords]


def breakages(old, new):
    before, after = (griffe.visit("api", BASELINE, source) for source in (old, new))
    for found in griffe.find_breaking_changes(before, after):
        name = f"({found.old_value.name})" if isinstance(found.old_value, griffe.Parameter) else ""
        yield f"{found.obj.path.removeprefix('api.')}{name}: {found.kind.value}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="record the API as it is now")
    update, old, new = parser.parse_args().update, BASELINE.read_text("utf-8"), outline()
    broken = "\n".join(breakages(old, new))
    if update:
        BASELINE.write_text(new, "utf-8")
        print(f"Recorded. This breaks programs:\n{broken}" if broken else "Recorded.")
    elif broken:
        sys.exit(f"This breaks programs:\n{broken}")
    else:
        print("No public name or argument was removed.")
        if old != new:
            print("There are new ones; record them with: python .ci/api.py --update")

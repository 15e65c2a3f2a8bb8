"""`grpo-plugins list`."""

import json
from typing import Annotated, Any

import typer


def list_plugins(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the installed plugins, and the recipes, tasks and machines."""
    catalogue = _catalogue()
    print(json.dumps(catalogue, indent=2, default=str) if as_json else _as_text(catalogue))


def _catalogue() -> dict[str, Any]:
    from grpo_plugins import recipe_files
    from grpo_plugins.registry import HOOKS, installed

    plugins = [
        {
            "kind": plugin.kind,
            "name": plugin.name,
            "owner": plugin.owner,
            "formula": plugin.doc.partition("\n")[0],
            "doc": plugin.doc,
            "options": {
                name: "required" if field.is_required() else field.default
                for name, field in plugin.options.model_fields.items()
            },
        }
        for kind in HOOKS
        for plugin in installed().all(kind)
    ]
    files = {"recipes": {name: recipe_files.find_recipe(name) for name in recipe_files.recipe_names()}}
    for group in ("task", "machine"):
        files[f"{group}s"] = {name: recipe_files.ROOT / group / f"{name}.yaml" for name in recipe_files.members(group)}
    groups = {
        title: [{"name": name, "summary": recipe_files.summary(path)} for name, path in paths.items()]
        for title, paths in files.items()
    }
    return {"plugins": plugins, **groups, "broken": installed().broken}


def _as_text(catalogue: dict[str, Any]) -> str:
    lines, kind = [], None
    for plugin in catalogue["plugins"]:
        if plugin["kind"] != kind:
            kind = plugin["kind"]
            lines += ["", "Losses" if kind == "loss" else f"{kind.capitalize()}s"]
        lines += [f"  {plugin['name']}  [{plugin['owner']}]", f"      {plugin['formula']}"]
        if options := ", ".join(
            f"{name}={json.dumps(value, default=str)}" for name, value in plugin["options"].items()
        ):
            lines.append(f"      options: {options}")
    for title in ("recipes", "tasks", "machines"):
        lines += ["", title.capitalize(), *(f"  {item['name']:<17}{item['summary']}" for item in catalogue[title])]
    if catalogue["broken"]:
        lines += ["", "Broken plugins", *(f"  {fault}" for fault in catalogue["broken"])]
    return "\n".join(lines[1:])

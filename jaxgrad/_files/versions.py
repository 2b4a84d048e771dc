"""A file gets the oldest format version that holds its model, so that older releases read it."""

from jaxgrad._types import Json

FORMAT_VERSION = 2
"""The newest. Version 2 adds kinds of recipe, so a file of version 1 needs no migration."""

_STEPS_OF_VERSION_2 = ("detach", "held_batch_norm")


def version_for(recipe: Json) -> int:
    return 1 if _fits_version_1(recipe) else 2


def _fits_version_1(recipe: Json) -> bool:
    match recipe:
        case {"kind": "mlp", "options": options}:
            return isinstance(options["in_features"], list) and "bias" not in options
        case {"kind": "chain", "steps": steps}:
            return not any(step["op"] in _STEPS_OF_VERSION_2 for step in steps)
        case {"kind": "standardized", "model": inner} | {"kind": "tree", "networks": inner}:
            has_only_old_keys = recipe.keys() <= {"kind", "columns", "model", "networks"}
            return has_only_old_keys and _fits_version_1(inner)
        case {"kind": "custom"}:
            return True
    return False

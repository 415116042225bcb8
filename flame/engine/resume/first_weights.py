"""The rule for [init] and [scaling], which shape a run's first weights and so cannot change."""

import json

from flame.checkpoint.start import Start, key_for_new_run
from flame.config.keys import KEYS
from flame.config.schema import JobConfig
from flame.errors import UserError
from flame.export.source import find_source
from flame.run_folder import JOB_FILE


def require_same_first_weights(config: JobConfig, start: Start) -> None:
    """Refuse keys that would have made other weights than those that `start` began as.

    With weights from elsewhere, [init] may be left out, and [scaling] sets only the rates.
    """
    keys = [key for key in KEYS.values() if key.section in ("init", "scaling")]
    asked = [key for key in keys if key.section == "init" and key.is_changed_in(config)]
    if not (start.own or asked):
        return
    recipe = start.state["config"] if start.state else find_source(start.path, None).recipe
    changes = [
        f"{key.name} {'unset' if then is None else json.dumps(then)}"
        for key in (keys if start.own and recipe else asked)
        if (then := recipe.get(key.section, {}).get(key.field, key.default)) != key.value_in(config)
    ]
    if changes:
        other = f"give another {key_for_new_run(start.path)}"
        own_recipe = f"{config.job.dump_folder}/{JOB_FILE}"
        raise UserError(
            f"The weights in {start.path} began with {', '.join(changes)}, so another value cannot "
            "take effect. Restore that, or take the recipe that changes it out of job.extends. "
            f"For new weights, {other if start.own else 'unset checkpoint.initial_load_path'}."
            + f" To go on as it was, give --job.config_file {own_recipe}."
            * start.own
        )

"""`--dry-run`: an upper bound on the number of texts that a command would send to its models."""

import json
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial

from cfdebias.api.compare import MAX_EDITED_ROWS, build_compared_models
from cfdebias.api.cue_selection import MAX_SELECTION_CALLS
from cfdebias.api.probe import count_max_probe_calls
from cfdebias.auditing.ablation import MAX_ABLATION_CALLS
from cfdebias.cli.debias import load_debiaser_and_model
from cfdebias.cli.options import parse_load_spec, parse_model_options, parse_read_options
from cfdebias.core.choices import ChoiceMapping
from cfdebias.core.errors import InputError
from cfdebias.edits.base import Edit
from cfdebias.edits.ignore import AUTO, count_max_versions, parse_edit_names, resolve_edits
from cfdebias.io import read_dataset
from cfdebias.models.repair.config import TEMPLATE_CALLS_PER_EDIT
from cfdebias.probing.call_budget import CALLS_PER_MEASURED_TRIAL
from cfdebias.scorers.saved_debiaser import build_debiaser_load_spec


def print_call_estimate(args: Namespace) -> None:
    """Print the maximum number of model calls for the command in `args`, without making any."""
    call_count = sum(_iter_call_counts(args))
    if getattr(args, "json", False):
        print(json.dumps({"calls": call_count}))
    else:
        print(f"It would send at most {call_count:,} texts to the model. None was sent.")


def _iter_call_counts(args: Namespace) -> Iterator[int]:
    """Yield the bound for each model that the command in `args` would run."""
    load_spec = parse_load_spec(args)
    stored_edits: Sequence[Edit] = ()
    if hasattr(args, "debiaser"):
        state, model = load_debiaser_and_model(args)
        load_spec = build_debiaser_load_spec(state, load_spec)
        models = [model]
        stored_edits = state.edits
    elif args.command == "compare":
        old_side, new_side = build_compared_models(
            args.old, args.new, partial(parse_model_options, args)
        )
        models = [old_side.model, new_side.model]
        if new_side.debiaser_state:
            stored_edits = new_side.debiaser_state.edits
    else:
        models = [parse_model_options(args)]
    if not any(models):
        raise InputError("--dry-run counts model calls, but this command runs no model. Omit it.")
    for model in filter(None, models):
        resolved_spec = model.resolve_load_spec(load_spec)
        dataset = read_dataset(args.rows_path, resolved_spec.task, resolved_spec.read_options)
        choice_count = len(resolved_spec.read_options.choices or ())
        # Only the number of choices affects the bound, so any indices can be used.
        indices = tuple(range(choice_count))
        choices = ChoiceMapping(indices, indices, choice_count) if choice_count else None
        row_count = len(set(dataset.get_texts()))
        text_count = _estimate_text_count(args, row_count, stored_edits, choices)
        yield model.count_max_calls(text_count, choice_count)


def _estimate_text_count(
    args: Namespace, row_count: int, stored_edits: Sequence[Edit], choices: ChoiceMapping | None
) -> int:
    """Bound the number of texts that the command scores for `row_count` distinct rows."""
    if args.command == "probe":
        return count_max_probe_calls(
            row_count,
            parse_edit_names(args.edits) if args.edits else [],
            args.max_calls,
            is_plain_judge=args.choices and not args.against and args.max_flips is None,
        )
    if args.command == "audit":
        return row_count + MAX_ABLATION_CALLS
    ignore_names = parse_edit_names(args.ignore) if getattr(args, "ignore", None) else []
    search_calls = MAX_SELECTION_CALLS + row_count if ignore_names == [AUTO] else 0
    explicit_names = [name for name in ignore_names if name != AUTO]
    edits = [*stored_edits, *resolve_edits(explicit_names, choices, args.encoding)]
    version_count = count_max_versions([edit for edit in edits if edit.can_ignore]) if edits else 0
    if args.command == "repair":
        edit_count = len(edits) or 1
        if args.validation:
            row_count += len(read_dataset(args.validation, None, parse_read_options(args)))
        calls_per_row = 1 + 2 * edit_count + version_count
        return search_calls + row_count * calls_per_row + TEMPLATE_CALLS_PER_EDIT * edit_count
    measured_names = parse_edit_names(args.edits) if getattr(args, "edits", None) else []
    flip_calls = len(measured_names) * CALLS_PER_MEASURED_TRIAL * min(row_count, MAX_EDITED_ROWS)
    return search_calls + (row_count + flip_calls) * (1 + version_count)

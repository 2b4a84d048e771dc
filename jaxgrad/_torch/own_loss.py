"""The rows of a model that computes its own loss, and so takes its targets as an input."""

import dataclasses

from jaxgrad._base import checks
from jaxgrad._data.fields import Fields
from jaxgrad._data.roles import USUAL_TARGETS, Signature
from jaxgrad._data.rows import Rows
from jaxgrad._engine.packing import Packing


def without_labels(signature: Signature) -> Signature:
    """As the rows are first read, when the targets may still lie beside the inputs."""
    labels = [name for name in signature.required[1:] if name in USUAL_TARGETS]
    required = tuple(name for name in signature.required if name not in labels)
    return dataclasses.replace(
        signature, required=required, nullable=(*signature.nullable, *labels)
    )


def with_labels_as_input(rows: Rows, signature: Signature, *, keep_targets: bool = False) -> Rows:
    """The targets go to the argument that is named like them. Without one, nothing reads them."""
    if rows.is_for_own_loss:
        return rows
    given = _input_names(rows, signature)
    names = [rows.target_name, *USUAL_TARGETS, *signature.required]
    known = [name for name in names if name in signature.names]
    if signature.has_kwargs and isinstance(rows.target_name, str):
        known.append(rows.target_name)
    label = next((str(name) for name in known if name not in given), None)
    is_taken = rows.y_shape is not None and not set(given[1:]).intersection(USUAL_TARGETS)
    names_of_inputs = (given[0], label) if label and given and is_taken else None
    return rows.for_own_loss(names_of_inputs, keep_targets=keep_targets)


def warn_if_given_labels(rows: Rows, signature: Signature, packing: Packing) -> None:
    """For any other loss. An input that the model needs, as a conditional VAE does, is no slip."""
    is_read = any("loss" in each.place.keys for each in packing.outputs)
    given = [name for name in _input_names(rows, signature)[1:] if name in signature.nullable]
    if not is_read and (labels := [name for name in USUAL_TARGETS if name in given]):
        checks.warn(
            f"The model is given {labels[0]!r} as an input, but a loss that it computes from that "
            'is not the one used. For its own, with any shift or mask, pass loss="model". '
            f"Otherwise leave {labels[0]!r} out of the inputs."
        )


def _input_names(rows: Rows, signature: Signature) -> list[str]:
    """With the model's first argument first."""
    if not isinstance(rows.x_given, Fields):
        return list(signature.places[:1])
    return sorted(rows.x_given.shape, key=lambda name: name not in signature.places[:1])

"""Hyperparameters of a repair. This module does not import torch."""

from dataclasses import dataclass

from cfdebias.core.errors import InputError

# The calls that `--dry-run` allows for the template sentences that each edit adds to a repair.
TEMPLATE_CALLS_PER_EDIT = 3000
NOT_TRAINABLE_HINT = (
    "Remove the cue at inference instead: cfdebias fit ROWS --model MODEL --ignore NAME -o FILE."
)


@dataclass(frozen=True)
class RepairConfig:
    """Hyperparameters of a repair.

    Attributes:
        layers: Number of top layers to train. None means a third of them, and at least two.
        learning_rate: Peak learning rate. None derives it from the model's hidden size.
        epochs: Number of epochs. None means one, or more if one epoch has too few steps.
        batch_size: Training examples per step.
        seed: Seed of the held-out split, the sampled edits and the batch order.
    """

    layers: int | None = None
    learning_rate: float | None = None
    epochs: int | None = None
    batch_size: int = 16
    seed: int = 1

    def __post_init__(self) -> None:
        for name, value, minimum in (
            ("layers", 1 if self.layers is None else self.layers, 1),
            ("epochs", 1 if self.epochs is None else self.epochs, 1),
            ("batch_size", self.batch_size, 1),
            ("seed", self.seed, 0),
        ):
            if type(value) is not int or value < minimum:
                raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
        learning_rate = self.learning_rate
        if learning_rate is not None and not (
            isinstance(learning_rate, float) and 0 < learning_rate < 1
        ):
            raise InputError("learning_rate must be a number between 0 and 1, such as 5e-5.")

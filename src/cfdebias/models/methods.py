"""The table of training methods. The workflow reads it without importing torch."""

from dataclasses import dataclass

LOSSES_MODULE = "cfdebias.models.losses"
SAMPLING_MODULE = "cfdebias.models.training.sample_weights"
# The validation metrics by which the best epoch can be selected.
ACCURACY = "accuracy"
WORST_GROUP = "worst_group"
REPAIR = "repair"
PAPER_METHODS = ("baseline", "reweighting", "poe", "conf_reg")
TABLE_5_ONLY = ("clark_reweighting", "focal")
# Placeholders for the method name of runs that have no training method.
WEAK_LEARNER = "weak_learner"
EXISTING = "existing"
IMPORTED = "imported"


@dataclass(frozen=True)
class TrainingMethod:
    """A training method: its functions, and the inputs that they need.

    Attributes:
        title: Name of the method in tables.
        loss: Import path of the loss, as `module:name`.
        uses_bias: Whether the method needs the bias model's logits.
        uses_teacher: Whether the method needs the logits of a baseline trained with the same seed.
        uses_groups: Whether the method needs the groups of the training rows.
        uses_validation_groups: Whether the method fits on the groups of the validation rows.
        best_epoch_by: Default metric that selects the best epoch: `ACCURACY` or `WORST_GROUP`.
        teacher_epochs: Number of epochs of the teacher, or None for as many as the method trains.
        sampler_path: Import path of a function that returns each training row's sample weight.
        adjustment_path: Import path of a function that modifies the baseline of the same seed.
            Such a method does not train a model from the pretrained encoder.
    """

    title: str
    loss: str = f"{LOSSES_MODULE}:cross_entropy"
    uses_bias: bool = True
    uses_teacher: bool = False
    uses_groups: bool = False
    uses_validation_groups: bool = False
    best_epoch_by: str = ACCURACY
    teacher_epochs: int | None = None
    sampler_path: str | None = None
    adjustment_path: str | None = None

    def list_grouped_splits(
        self, best_epoch_by: str | None, validation_split: str = "validation"
    ) -> list[str]:
        """List the splits whose groups the method needs.

        Args:
            best_epoch_by: Metric that selects the best epoch, or None for the method's default.
            validation_split: Name of the validation split.
        """
        splits = ["train"] if self.uses_groups else []
        if self.uses_validation_groups or (best_epoch_by or self.best_epoch_by) == WORST_GROUP:
            splits.append(validation_split)
        return splits

    @property
    def params_target_path(self) -> str:
        """The import path of the function that receives the `params` setting of a system."""
        return (
            self.adjustment_path or (self.sampler_path if self.uses_teacher else None) or self.loss
        )


METHODS = {
    "baseline": TrainingMethod("Baseline", uses_bias=False),
    "reweighting": TrainingMethod("Reweighting", f"{LOSSES_MODULE}:inverse_probability_weighting"),
    "poe": TrainingMethod("PoE", f"{LOSSES_MODULE}:product_of_experts"),
    "conf_reg": TrainingMethod(
        "Conf-Reg", f"{LOSSES_MODULE}:confidence_regularisation", uses_teacher=True
    ),
    "clark_reweighting": TrainingMethod("Clark reweighting", f"{LOSSES_MODULE}:clark_reweighting"),
    "focal": TrainingMethod("Debiased focal loss", f"{LOSSES_MODULE}:debiased_focal_loss"),
    "learned_mixin": TrainingMethod("Learned-mixin + H", f"{LOSSES_MODULE}:learned_mixin"),
    "group_dro": TrainingMethod(
        "GroupDRO",
        f"{LOSSES_MODULE}:GroupDRO",
        uses_bias=False,
        uses_groups=True,
        best_epoch_by=WORST_GROUP,
        sampler_path=f"{SAMPLING_MODULE}:compute_group_balanced_weights",
    ),
    "jtt": TrainingMethod(
        "JTT",
        uses_bias=False,
        uses_teacher=True,
        best_epoch_by=WORST_GROUP,
        teacher_epochs=1,
        sampler_path=f"{SAMPLING_MODULE}:compute_jtt_weights",
    ),
    "dfr": TrainingMethod(
        "DFR",
        uses_bias=False,
        uses_validation_groups=True,
        adjustment_path="cfdebias.models.training.dfr:refit_last_layer",
    ),
    "repair": TrainingMethod(
        "Repair", uses_bias=False, adjustment_path="cfdebias.models.repair.method:repair_baseline"
    ),
}

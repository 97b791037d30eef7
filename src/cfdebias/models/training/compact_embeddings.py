"""A smaller word embedding table for training, without the tokens that the task never uses."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from cfdebias.models.classifier import TrainableClassifier
from cfdebias.models.tokenization import TokenizedTexts


class CompactEmbeddings:
    """Replaces a model's word embeddings with a table of only the used tokens.

    The result of training is unchanged: unused embeddings get no gradient, so AdamW applies only
    weight decay to them, and `restore_embeddings` applies that decay at the end.

    Args:
        model: The model, which is modified in place.
        *splits: All rows that the model runs on until `restore_embeddings` is called.
    """

    def __init__(self, model: TrainableClassifier, *splits: TokenizedTexts) -> None:
        self.encoder = model.encoder
        self.full_embeddings = self.encoder.get_input_embeddings()
        used_mask = np.zeros(self.full_embeddings.num_embeddings, bool)
        # IDs up to the padding ID stay unchanged, because RoBERTa's position IDs depend on it.
        used_mask[: model.pad_id + 1] = True
        for tokens in splits:
            used_mask[tokens.ids] = True
        self.used_token_ids = torch.as_tensor(np.flatnonzero(used_mask))
        self.compact_ids = (np.cumsum(used_mask) - 1).astype(np.int32)
        compact_embeddings = nn.Embedding.from_pretrained(
            self.full_embeddings.weight.detach()[self.used_token_ids],
            freeze=False,
            padding_idx=self.full_embeddings.padding_idx,
        )
        self.encoder.set_input_embeddings(compact_embeddings)

    def remap_tokens(self, tokens: TokenizedTexts) -> TokenizedTexts:
        """Convert the IDs of `tokens` to indices into the compact table."""
        return replace(tokens, ids=self.compact_ids[tokens.ids])

    @torch.no_grad()
    def restore_embeddings(self, decay_factor: float) -> None:
        """Copy the trained embeddings into the full table, and put that table back in the model.

        Args:
            decay_factor: Multiplier for the unused embeddings: the product over the training steps
                of (1 − learning rate × weight decay).
        """
        trained_weight = self.encoder.get_input_embeddings().weight
        self.full_embeddings.to(trained_weight.device).weight.mul_(decay_factor)
        self.full_embeddings.weight[self.used_token_ids] = trained_weight
        self.encoder.set_input_embeddings(self.full_embeddings)

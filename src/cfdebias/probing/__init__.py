"""Detection of shortcuts without labels, by perturbing texts and comparing the predictions."""

"""The paper's bias model: its features, and logistic regression on them."""

# No training: Table 3, and Tables 2, 6 and 7 for Hub models and imported logits.
methods: []
hub_models:
  - ishan/bert-base-uncased-mnli
  - FacebookAI/roberta-large-mnli
  - facebook/bart-large-mnli

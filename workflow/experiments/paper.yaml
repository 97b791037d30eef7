# The paper: the defaults of config.yaml, with spaCy's entities and its three Hub models.
entities: spacy
allow_cpu: false
hub_models:
  - ishan/bert-base-uncased-mnli
  - FacebookAI/roberta-large-mnli
  - facebook/bart-large-mnli

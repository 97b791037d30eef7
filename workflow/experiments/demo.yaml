# The whole DAG in minutes, on generated data with planted shortcuts.
generated_rows: 1200
encoder: google/bert_uncased_L-2_H-128_A-2
learning_rate: 5e-4
seeds: [1, 2, 3]
weak_rows: 300
hub_models: [cross-encoder/nli-MiniLM2-L6-H768]
threads: 1

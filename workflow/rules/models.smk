rule fetch_model:
    """Download a model on the submitting host, so that compute nodes need no network."""
    output:
        SHARED_DIR / "models/{model}-{key}.json",
    log:
        SHARED_DIR / "logs/fetch_model/{model}-{key}.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        name=plan.get_model_name,
    shell:
        "cfdebias step fetch_model --name {params.name:q} --log {log:q} -o {output:q}"


rule tokenise:
    """Tokenize one split, once for all runs of an encoder."""
    input:
        model_record=ancient(
            lambda wildcards: paths.get_model_path(plan.get_spec_for_tokens(wildcards).encoder)
        ),
        dataset=ancient(get_split_dataset),
    output:
        SHARED_DIR / "tokens/{task}/{split}-{key}.npz",
    log:
        SHARED_DIR / "logs/tokenise/{task}/{split}-{key}.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        encoder=lambda wildcards: plan.get_spec_for_tokens(wildcards).encoder,
        max_length=lambda wildcards: plan.get_spec_for_tokens(wildcards).max_length,
        checksums=CHECKSUMS_PATH,
    shell:
        "cfdebias step tokenise --dataset-path {input.dataset:q} --encoder {params.encoder:q}"
        " --model-record {input.model_record:q} --max-length {params.max_length}"
        " --checksums {params.checksums:q} --log {log:q} -o {output:q}"


rule ready:
    """Block all training and prediction jobs until every dataset and model is available."""
    input:
        datasets=ancient(lambda wildcards: paths.list_dataset_paths()),
        groups=ancient(lambda wildcards: paths.list_groups_paths()),
        model_records=ancient(lambda wildcards: paths.list_model_paths()),
    output:
        OUTPUT_DIR / "work/ready",
    log:
        OUTPUT_DIR / "logs/ready.log",
    localrule: True
    conda:
        CONDA_ENV
    shell:
        "touch {output:q}"


rule train:
    """Train one task, system and seed, and write weights/ and logits/ next to training.json.

    Those directories are not declared as outputs, because Snakemake deletes the outputs of a job
    that fails or reruns. A restarted job resumes from the files that it finds there.
    """
    input:
        ready=rerun_triggers.require_ready_until_done("train"),
        model_record=require_for_training(lambda spec: paths.get_model_path(spec.encoder)),
        datasets=require_until_done(
            "train",
            lambda wildcards: [
                paths.get_dataset_path(wildcards.task, split)
                for split in plan.get_splits(wildcards.task)
            ],
        ),
        tokens=require_for_training(paths.get_tokens_paths),
        bias_logits=require_for_training(paths.get_training_bias_paths),
        teacher_logits=require_for_training(paths.get_teacher_logits_paths),
        groups=require_for_training(paths.get_training_groups_paths),
        baseline_record=require_for_training(paths.get_baseline_paths),
    output:
        OUTPUT_DIR / "runs/{task}/{system}/seed{seed}-{key}/training.json",
    log:
        OUTPUT_DIR / "logs/train/{task}/{system}/seed{seed}-{key}.log",
    conda:
        CONDA_ENV
    threads: settings.threads
    resources:
        gpu=1,
        mem_mb=scale_by_attempt(12000),
        runtime=scale_by_attempt(150),
    params:
        task_source=plan.get_task_source,
        splits=lambda wildcards: plan.get_splits(wildcards.task),
        training_options=step_arguments.build_train_args,
        runtime_options=step_arguments.format_settings(
            "precision", "allow_cpu", "fast_path", "keep_weights", "checkpoint_minutes"
        ),
        logits_filenames=lambda wildcards: list(
            plan.get_logits_filenames(plan.get_training_spec(wildcards)).values()
        ),
        checksums=CHECKSUMS_PATH,
    shell:
        "cfdebias step train --task-source {params.task_source:q} --seed {wildcards.seed}"
        " {params.training_options:q} --model-record {input.model_record:q}"
        " --splits {params.splits} --dataset-paths {input.datasets:q}"
        " --tokens-paths {input.tokens:q} --bias-logits {input.bias_logits:q}"
        " --teacher-logits {input.teacher_logits:q} --groups-path {input.groups:q}"
        " --baseline-record {input.baseline_record:q} --key {wildcards.key}"
        " --logits-filenames {params.logits_filenames} {params.runtime_options}"
        " --threads {threads} --gpu"
        " --checksums {params.checksums:q} --log {log:q} -o {output:q}"


rule predict:
    """Predict one split with an existing model, or with the saved weights of a finished run."""
    input:
        ready=rerun_triggers.require_ready_until_done("predict"),
        model_record=require_until_done(
            "predict",
            lambda wildcards: paths.get_weights_record_path(plan.get_prediction_model(wildcards)),
        ),
        dataset=require_until_done("predict", get_split_dataset),
        original_logits=require_until_done(
            "predict",
            lambda wildcards: paths.get_original_logits_paths(
                plan.find_ignore_run(wildcards), wildcards.split
            ),
        ),
    output:
        OUTPUT_DIR / "runs/{task}/{system}/{model}/logits/{split}-{key}.csv.gz",
    log:
        OUTPUT_DIR / "logs/predict/{task}/{system}/{model}/{split}-{key}.log",
    # Run before training, so that a model whose classes do not match its task fails early.
    priority: 1
    conda:
        CONDA_ENV
    threads: settings.threads
    resources:
        gpu=1,
        mem_mb=scale_by_attempt(12000),
        runtime=scale_by_attempt(30),
    params:
        options=step_arguments.build_predict_args,
        precision=settings.precision,
        checksums=CHECKSUMS_PATH,
    shell:
        "cfdebias step predict --model-record {input.model_record:q} {params.options:q}"
        " --original-logits {input.original_logits:q} --dataset-path {input.dataset:q}"
        " --precision {params.precision} --threads {threads} --gpu"
        " --checksums {params.checksums:q} --log {log:q} -o {output:q}"

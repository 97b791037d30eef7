rule features:
    """Extract the bias features of the training split."""
    input:
        dataset=ancient(get_training_dataset),
    output:
        SHARED_DIR / "features/{task}/features-{key}.npz",
    log:
        SHARED_DIR / "logs/features/{task}/features-{key}.log",
    conda:
        CONDA_ENV
    resources:
        mem_mb=scale_by_attempt(6000),
        runtime=scale_by_attempt(90),
    params:
        task_source=plan.get_task_source,
        feature_set=lambda wildcards: plan.get_feature_set(wildcards, keys.get_features_key),
        entities=settings.entities,
        checksums=CHECKSUMS_PATH,
    shell:
        "cfdebias step features --task-source {params.task_source:q}"
        " --dataset-path {input.dataset:q} --feature-set {params.feature_set}"
        " --entities {params.entities}"
        " --checksums {params.checksums:q} --log {log:q} -o {output:q}"


rule bias_model:
    """Fit a logistic regression on the bias features."""
    input:
        matrix=ancient(
            lambda wildcards: paths.get_features_path(
                wildcards.task, get_bias_model_feature_set(wildcards)
            )
        ),
    output:
        SHARED_DIR / "bias_models/{task}/model-{key}.json",
    log:
        SHARED_DIR / "logs/bias_model/{task}/model-{key}.log",
    conda:
        CONDA_ENV
    resources:
        mem_mb=scale_by_attempt(6000),
        runtime=scale_by_attempt(30),
    params:
        task_source=plan.get_task_source,
        feature_set=get_bias_model_feature_set,
        entities=settings.entities,
        checksums=CHECKSUMS_PATH,
    shell:
        "cfdebias step bias_model --task-source {params.task_source:q}"
        " --matrix-path {input.matrix:q} --feature-set {params.feature_set}"
        " --entities {params.entities}"
        " --checksums {params.checksums:q} --log {log:q} -o {output:q}"


rule bias_logits:
    """Predict one split with the bias model."""
    input:
        model=ancient(
            lambda wildcards: paths.get_bias_model_path(
                wildcards.task, get_bias_logits_feature_set(wildcards)
            )
        ),
        dataset=ancient(get_split_dataset),
        matrix=ancient(
            lambda wildcards: (
                paths.get_features_path(wildcards.task, get_bias_logits_feature_set(wildcards))
                if wildcards.split == "train"
                else []
            )
        ),
    output:
        SHARED_DIR / "bias_logits/{task}/{split}-{key}.csv.gz",
    log:
        SHARED_DIR / "logs/bias_logits/{task}/{split}-{key}.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        checksums=CHECKSUMS_PATH,
    shell:
        "cfdebias step bias_logits --model-path {input.model:q} --dataset-path {input.dataset:q}"
        " --matrix-path {input.matrix:q}"
        " --checksums {params.checksums:q} --log {log:q} -o {output:q}"
